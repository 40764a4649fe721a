"""Compiled CPU loops, and the native entries by which the frameworks call them. Needs Numba."""
