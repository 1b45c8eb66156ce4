"""`bench`, `pair` and `check`."""
