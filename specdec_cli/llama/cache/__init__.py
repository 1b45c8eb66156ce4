"""Rolling a cache back, and reusing what it holds."""
