"""onnxruntime's Python interface, and the runners behind it."""

SESSION_LOG_VARIABLE = "LOCKSTEP_SESSION_LOG"
