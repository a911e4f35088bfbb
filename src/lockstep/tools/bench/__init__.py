"""Times a model and its kernels."""
