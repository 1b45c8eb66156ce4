"""The public API, on which the commands and the server are built."""
