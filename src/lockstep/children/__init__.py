"""Calls functions in child processes, where a crash or a hang is only a failed call.

An old onnxruntime brings an old Python, and lockstep is not installed beside it. So `wire` and
`serving` keep to Python 3.7 and NumPy, and import each other relatively.
"""
