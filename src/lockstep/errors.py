"""The exceptions that lockstep raises. Where onnxruntime has a name for one, it is kept."""


class LockstepError(Exception):
    """The base of every error that lockstep raises on purpose."""


class InvalidArgument(LockstepError, ValueError):
    """An input, an option or a value met while running is not acceptable."""


class NoSuchFile(LockstepError, FileNotFoundError):
    """A model or its external data is missing."""


class InvalidProtobuf(LockstepError):
    """The file is not an ONNX model."""


class InvalidGraph(LockstepError):
    """The model breaks a rule of ONNX."""


class UnsupportedModel(LockstepError, NotImplementedError):
    """The model is valid, but uses something that lockstep cannot run."""


class DeviceError(LockstepError, RuntimeError):
    """A device is missing, unusable, or failed."""


class Fail(LockstepError, RuntimeError):
    """A run could not be completed, or was stopped."""


class RuntimeException(LockstepError, RuntimeError):
    """Something that was asked for is not there."""


class OutOfMemory(Fail, RuntimeException, MemoryError):
    """Tensors do not fit in a device's memory. onnxruntime raises either base class for this."""


class CompilerError(LockstepError, RuntimeError):
    """lockstep broke one of its own invariants. The model is not to blame."""


class OperatorError(LockstepError, RuntimeError):
    """A user's definition of an operator is faulty. The model is not to blame."""


class TensorCoresFailed(CompilerError):
    """Tensor-core functions did not compile or load. `causes` has the reason for each, by name."""

    def __init__(self, causes: dict[str, str]) -> None:
        super().__init__(causes)
        self.causes = causes

    def warning(self, verb: str, nodes: list[str]) -> str:
        return (
            f"The tensor-core kernels of {some_of(list(dict.fromkeys(nodes)))} did not {verb}, so "
            f"slower generic kernels take their place. The cause: {self.first_cause}"
        )

    @property
    def first_cause(self) -> str:
        return next(iter(self.causes.values()))


NotImplemented = UnsupportedModel
EPFail = DeviceError
EngineError = CompilerError


class GuardFailed(Exception):
    """A variant does not cover this run. `symbols` holds the sizes that were known by then."""

    def __init__(self, symbols: dict[str, int]) -> None:
        super().__init__("the compiled variant does not cover these sizes")
        self.symbols = symbols


def some_of(names: list[str], most: int = 8) -> str:
    rest = f" and {len(names) - most} more" if len(names) > most else ""
    return ", ".join(names[:most]) + rest


def describe_fault(site: str, index: int, extent: int) -> str:
    """The message for a value that a kernel found out of range. `site` is its template."""
    valid = f"from {-extent} to {extent - 1}" if extent else "none, as the axis is empty"
    # A position that may not count from the end was checked less the extent, if it is negative.
    position = index + extent if index < 0 else index
    return site.format(index=index, valid=valid, position=position, last=extent - 1)


def unreadable(path: object, error: Exception) -> NoSuchFile:
    reason = getattr(error, "strerror", None) or error
    return NoSuchFile(f"Cannot read {str(path)!r}: {reason}. Check the path.")
