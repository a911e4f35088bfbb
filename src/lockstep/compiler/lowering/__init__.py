"""Lowers a model's nodes to primitives. The operators themselves are in `ops`."""
