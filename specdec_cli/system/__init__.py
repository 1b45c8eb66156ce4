"""Files, streams, signals and child processes."""
