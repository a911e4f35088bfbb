"""Rules that keep a statically quantized graph in integers, with bytes between its layers."""
