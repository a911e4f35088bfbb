"""An ONNX inference engine whose CPU and GPU give the same answer."""

from lockstep.api.binding import IOBinding
from lockstep.api.environment import (
    disable_telemetry_events,
    enable_telemetry_events,
    get_all_providers,
    get_device,
    preload_dlls,
)
from lockstep.api.logs import set_default_logger_severity, set_default_logger_verbosity
from lockstep.api.options import (
    ExecutionMode,
    ExecutionOrder,
    GraphOptimizationLevel,
    RunOptions,
    SessionOptions,
)
from lockstep.api.provider_options import IGNORED_PROVIDER_OPTIONS
from lockstep.api.providers import get_available_providers
from lockstep.api.session import InferenceSession, NodeArg
from lockstep.api.values import OrtValue
from lockstep.errors import (
    DeviceError,
    EngineError,
    EPFail,
    Fail,
    InvalidArgument,
    InvalidGraph,
    InvalidProtobuf,
    LockstepError,
    NoSuchFile,
    OutOfMemory,
    RuntimeException,
    UnsupportedModel,
)

# Not in `__all__`, where it would hide the built-in constant.
from lockstep.errors import NotImplemented as NotImplemented
from lockstep.host.randomness import set_seed
from lockstep.program.signature import Metadata as ModelMetadata

__version__ = "0.1.0"

__all__ = [
    "IGNORED_PROVIDER_OPTIONS",
    "DeviceError",
    "EPFail",
    "EngineError",
    "ExecutionMode",
    "ExecutionOrder",
    "Fail",
    "GraphOptimizationLevel",
    "IOBinding",
    "InferenceSession",
    "InvalidArgument",
    "InvalidGraph",
    "InvalidProtobuf",
    "LockstepError",
    "ModelMetadata",
    "NoSuchFile",
    "NodeArg",
    "OrtValue",
    "OutOfMemory",
    "RunOptions",
    "RuntimeException",
    "SessionOptions",
    "UnsupportedModel",
    "disable_telemetry_events",
    "enable_telemetry_events",
    "get_all_providers",
    "get_available_providers",
    "get_device",
    "preload_dlls",
    "set_default_logger_severity",
    "set_default_logger_verbosity",
    "set_seed",
]
