"""Compiled CPU loops on plain arrays. Importing a submodule imports Numba."""
