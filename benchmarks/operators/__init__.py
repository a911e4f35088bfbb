"""Each operator alone, beside onnxruntime: `python -m benchmarks.operators`."""
