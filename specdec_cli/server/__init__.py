"""An OpenAI-compatible HTTP server, built on the public API alone. `batch` shares its requests and replies."""
