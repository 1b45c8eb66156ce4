"""The hook that puts our kernels into ggml's graphs."""
