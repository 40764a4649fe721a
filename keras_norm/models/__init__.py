"""Looking into a model: its layers, its graph, their calls and its data."""
