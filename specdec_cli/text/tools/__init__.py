"""Tool calls: how each family of models writes them, a grammar that keeps them valid, and reading them back."""
