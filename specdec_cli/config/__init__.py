"""Options, their allowed values, and profiles."""
