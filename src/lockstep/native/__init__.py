"""The stand-in for `libonnxruntime.so`, through which programs in other languages run on lockstep.

`c/` has onnxruntime's function table, and `library` builds it. That library embeds Python, and
calls `entries` to load a model and for the runs that it cannot replay itself.
"""
