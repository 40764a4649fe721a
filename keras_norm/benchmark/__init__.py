"""Times the layers and tools against their peers: `python -m keras_norm.benchmark`."""
