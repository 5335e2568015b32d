"""PyTorch and pycolmap."""
