"""Chat templates, and the conventions by which a model's output is read."""
