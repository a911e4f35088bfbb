"""The names that `import lockstep` gives."""

from lockstep.api.allocators import (
    OrtAllocatorType,
    OrtArenaCfg,
    OrtMemoryInfo,
    OrtMemType,
    create_and_register_allocator,
    create_and_register_allocator_v2,
)
from lockstep.api.binding import IOBinding
from lockstep.api.binding import IOBinding as SessionIOBinding
from lockstep.api.devices import OrtDevice
from lockstep.api.environment import (
    copy_tensors,
    disable_telemetry_events,
    enable_telemetry_events,
    get_all_providers,
    get_build_info,
    get_device,
    get_version_string,
    has_collective_ops,
    preload_dlls,
    print_debug_info,
    set_global_thread_pool_sizes,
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
    CompilerError,
    DeviceError,
    EngineError,
    EPFail,
    Fail,
    InvalidArgument,
    InvalidGraph,
    InvalidProtobuf,
    LockstepError,
    NoSuchFile,
    OperatorError,
    OutOfMemory,
    RuntimeException,
    UnsupportedModel,
)

# Not in `__all__`, where it would hide the built-in constant.
from lockstep.errors import NotImplemented as NotImplemented
from lockstep.host.randomness import set_seed
from lockstep.program.signature import Metadata as ModelMetadata

__all__ = [
    "IGNORED_PROVIDER_OPTIONS",
    "CompilerError",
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
    "OperatorError",
    "OrtAllocatorType",
    "OrtArenaCfg",
    "OrtDevice",
    "OrtMemType",
    "OrtMemoryInfo",
    "OrtValue",
    "OutOfMemory",
    "RunOptions",
    "RuntimeException",
    "SessionIOBinding",
    "SessionOptions",
    "UnsupportedModel",
    "copy_tensors",
    "create_and_register_allocator",
    "create_and_register_allocator_v2",
    "disable_telemetry_events",
    "enable_telemetry_events",
    "get_all_providers",
    "get_available_providers",
    "get_build_info",
    "get_device",
    "get_version_string",
    "has_collective_ops",
    "preload_dlls",
    "print_debug_info",
    "set_default_logger_severity",
    "set_default_logger_verbosity",
    "set_global_thread_pool_sizes",
    "set_seed",
]
