"""Compiled implementations of the operations in `maths`."""
