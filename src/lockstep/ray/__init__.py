"""Batch jobs on Ray Data, and the server on Ray Serve. Needs the extra `ray`."""

from lockstep.ray.predictor import Predictor

__all__ = ["Predictor"]
