"""Batch jobs, cut into pieces that are safe to redo. Needs the extra `serve`."""
