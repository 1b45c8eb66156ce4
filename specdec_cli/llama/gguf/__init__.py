"""What a GGUF's header says, and writing a quantised copy."""
