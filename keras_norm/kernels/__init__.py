"""Compiled CPU loops on plain arrays. Most submodules import Numba."""
