"""The plugins for TensorRT that detectors are exported with."""
