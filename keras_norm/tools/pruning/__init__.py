"""Removes channels from a model.

`tracing` follows each channel through the graph, by the rules in `elementwise`, `layout`, `scaling`
and `products`, and records in a `channels.Registry` which are tied and which must stay. `requests`
or `selection` chooses among the rest, and `building` makes the narrower model.
"""

from keras_norm.tools.pruning.pruner import prune

__all__ = ["prune"]
