"""What runners and probes call in a child. `common` and `onnxruntime_engine` need no lockstep."""
