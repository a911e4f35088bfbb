"""Rewrites a float32 model as standard ONNX with QuantizeLinear and DequantizeLinear nodes."""
