"""Static-shape, exactly resumable batches for JAX and PyTorch."""
