"""The kernel of cross-map normalization."""
