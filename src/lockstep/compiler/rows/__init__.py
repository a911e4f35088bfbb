"""Dependence analysis along the batch axis: whether feeds may share a run."""
