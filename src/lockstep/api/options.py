"""onnxruntime's options for a session and for a run."""

from __future__ import annotations

import enum
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from lockstep.api.entries import check_entry
from lockstep.api.values import OrtValue
from lockstep.dtypes import DType
from lockstep.errors import InvalidArgument, RuntimeException, UnsupportedModel
from lockstep.host.definitions import Function, Operators
from lockstep.store.source import Initializer


class GraphOptimizationLevel(enum.IntEnum):
    """onnxruntime's levels. All but `ORT_DISABLE_ALL` enable every rewrite and fusion."""

    ORT_DISABLE_ALL = 0
    ORT_ENABLE_BASIC = 1
    ORT_ENABLE_EXTENDED = 2
    ORT_ENABLE_LAYOUT = 3
    ORT_ENABLE_ALL = 99


class ExecutionMode(enum.IntEnum):
    ORT_SEQUENTIAL = 0
    ORT_PARALLEL = 1


class ExecutionOrder(enum.IntEnum):
    DEFAULT = 0
    PRIORITY_BASED = 1
    MEMORY_EFFICIENT = 2


@dataclass(slots=True)
class SessionOptions:
    """The settings of a session.

    `intra_op_num_threads` of 0 or less means one thread for each core that the process may use.
    `log_severity_level` is 0 (verbose) to 4 (fatal only); at -1, the `lockstep` logger's own level
    decides. `verify` checks the first run of each variant against the reference interpreter.
    `allow_engine_code` lets an engine's native code run whatever its name, also from bytes.
    Without `enable_cpu_mem_arena`, each run on the CPU frees its memory when it ends.

    `inter_op_num_threads`, `use_deterministic_compute` and the fields from `execution_mode` to
    `logid` have no effect.
    """

    intra_op_num_threads: int = 0
    inter_op_num_threads: int = 0
    graph_optimization_level: GraphOptimizationLevel = GraphOptimizationLevel.ORT_ENABLE_ALL
    log_severity_level: int = -1
    enable_profiling: bool = False
    profile_file_prefix: str = "onnxruntime_profile_"
    verify: bool = False
    use_per_session_threads: bool = True
    enable_cpu_mem_arena: bool = True

    execution_mode: ExecutionMode = ExecutionMode.ORT_SEQUENTIAL
    execution_order: ExecutionOrder = ExecutionOrder.DEFAULT
    enable_mem_pattern: bool = True
    enable_mem_reuse: bool = True
    log_verbosity_level: int = 0
    logid: str = ""
    optimized_model_filepath: str = ""
    use_deterministic_compute: bool = False

    allow_engine_code: bool = field(default=False, kw_only=True)

    _entries: dict[str, str] = field(default_factory=dict, init=False, repr=False)
    _by_name: dict[str, int] = field(default_factory=dict, init=False, repr=False)
    _by_denotation: dict[str, int] = field(default_factory=dict, init=False, repr=False)
    _initializers: dict[str, Initializer] = field(default_factory=dict, init=False, repr=False)
    _files: dict[str, bytes] = field(default_factory=dict, init=False, repr=False)
    _operators: Operators = field(default_factory=Operators, init=False, repr=False)
    _providers: dict[str, dict[str, str]] = field(default_factory=dict, init=False, repr=False)

    def add_free_dimension_override_by_name(self, name: str, size: int, /) -> None:
        """Compiles the model for this one size of the inputs' dimensions that have the name."""
        self._by_name[name] = _size(name, size)

    def add_free_dimension_override_by_denotation(self, denotation: str, size: int, /) -> None:
        self._by_denotation[denotation.lower()] = _size(denotation, size)

    def add_session_config_entry(self, key: str, value: str, /) -> None:
        check_entry(key, value)
        self._entries[key] = value

    def get_session_config_entry(self, key: str, /) -> str:
        return _entry(self._entries, key)

    def add_provider(self, name: str, options: Mapping[str, str], /) -> None:
        """Lists a provider, for a session that is given no `providers`."""
        self._providers[name] = dict(options)

    def has_providers(self) -> bool:
        return bool(self._providers)

    def add_operator(self, domain: str, name: str, lowering: Function, /) -> None:
        """Defines an operator by `lowering(builder, *inputs, **attributes)`."""
        self._operators.add_operator(domain, name, lowering)

    def add_numpy_operator(
        self, domain: str, name: str, function: Function, /, outputs: Function | None = None
    ) -> None:
        """Defines an operator by `function(*arrays, **attributes)`. `outputs` declares results."""
        self._operators.add_numpy_operator(domain, name, function, outputs)

    def register_custom_ops_library(self, path: str, /) -> None:
        raise UnsupportedModel(
            f"lockstep cannot load custom operators ({path!r}). Add them in Python, as "
            "docs/own-operators.md shows."
        )

    def add_initializer(self, name: str, value: OrtValue, /) -> None:
        """Replaces the initializer of this name, if the model has one, by a copy of the value."""
        _require_new([name], self._initializers)
        self._initializers[name] = _initializer(name, value, is_external=False)

    def add_external_initializers(
        self, names: Sequence[str], values: Sequence[OrtValue], /
    ) -> None:
        """Replaces initializers in external data, whose files may be absent, by copies."""
        _require_new(names, self._initializers, values)
        pairs = zip(names, values, strict=True)
        self._initializers |= {name: _initializer(name, x, is_external=True) for name, x in pairs}

    def add_external_initializers_from_files_in_memory(
        self, names: Sequence[str], buffers: Sequence[Any], lengths: Sequence[int], /
    ) -> None:
        """Replaces all files of external data, by their locations, with copies of the buffers."""
        _require_new(names, self._files, buffers, lengths)
        files = {}
        for name, buffer, length in zip(names, buffers, lengths, strict=True):
            content = buffer if isinstance(buffer, bytes) else memoryview(buffer).tobytes()
            if not 0 <= length <= len(content):
                raise InvalidArgument(f"{name!r} has {len(content)} bytes, not {length}.")
            files[name] = content[:length]
        self._files |= files


@dataclass(slots=True)
class RunOptions:
    """The settings of a run. Setting `terminate`, from any thread, ends its runs with `Fail`.

    The other fields have no effect, and of the entries only that for arena shrinkage has one.
    """

    terminate: bool = False
    log_severity_level: int = -1
    log_verbosity_level: int = 0
    logid: str = ""
    only_execute_path_to_fetches: bool = False
    _entries: dict[str, str] = field(default_factory=dict, init=False, repr=False)

    def add_run_config_entry(self, key: str, value: str, /) -> None:
        check_entry(key, value)
        self._entries[key] = value

    def add_active_adapter(self, adapter: Any, /) -> None:
        raise UnsupportedModel(
            "lockstep does not load LoRA adapters. Put the adapter's parameters into the feed."
        )

    def get_run_config_entry(self, key: str, /) -> str:
        return _entry(self._entries, key)


def _require_new(names: Sequence[str], known: Mapping[str, object], *lists: Sequence[Any]) -> None:
    if any(len(x) != len(names) for x in lists):
        raise InvalidArgument(f"Give one value for each of the {len(names)} names.")
    if len({*names, *known}) < len(names) + len(known):
        raise InvalidArgument(f"A name among {list(names)} is added twice. Add each just once.")


def _initializer(name: str, value: OrtValue, is_external: bool) -> Initializer:
    if not isinstance(value, OrtValue) or not value.is_tensor() or "string" in value.data_type():
        raise InvalidArgument(
            f"The initializer {name!r} needs an OrtValue with a tensor of numbers. Make one with "
            "OrtValue.ortvalue_from_numpy."
        )
    dtype, array = DType(value.element_type()), value.numpy()
    content = array.astype(dtype.numpy, copy=False).tobytes()
    return Initializer(dtype=dtype, shape=array.shape, content=content, is_external=is_external)


def _size(name: str, size: int) -> int:
    if not 0 <= size < 1 << 63 or size != int(size):
        raise InvalidArgument(f"The dimension {name!r} needs a size from 0 on, not {size!r}.")
    return int(size)


def _entry(entries: dict[str, str], key: str) -> str:
    if key not in entries:
        raise RuntimeException(f"The options have no entry {key!r}. They have {list(entries)}.")
    return entries[key]
