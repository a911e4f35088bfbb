"""onnxruntime's options for a session and for a run."""

from __future__ import annotations

import enum
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from lockstep.api.entries import check_entry
from lockstep.errors import InvalidArgument, RuntimeException, UnsupportedModel


class GraphOptimizationLevel(enum.IntEnum):
    """`ORT_DISABLE_ALL` switches off every rewrite and fusion. The other levels enable them all."""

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

    The fields from `execution_mode` on, and `inter_op_num_threads`, have no effect.
    """

    intra_op_num_threads: int = 0
    inter_op_num_threads: int = 0
    graph_optimization_level: GraphOptimizationLevel = GraphOptimizationLevel.ORT_ENABLE_ALL
    log_severity_level: int = -1
    enable_profiling: bool = False
    profile_file_prefix: str = "onnxruntime_profile_"
    verify: bool = False
    use_per_session_threads: bool = True

    execution_mode: ExecutionMode = ExecutionMode.ORT_SEQUENTIAL
    execution_order: ExecutionOrder = ExecutionOrder.DEFAULT
    enable_cpu_mem_arena: bool = True
    enable_mem_pattern: bool = True
    enable_mem_reuse: bool = True
    log_verbosity_level: int = 0
    logid: str = ""
    optimized_model_filepath: str = ""
    use_deterministic_compute: bool = False

    _entries: dict[str, str] = field(default_factory=dict, init=False, repr=False)
    _by_name: dict[str, int] = field(default_factory=dict, init=False, repr=False)
    _by_denotation: dict[str, int] = field(default_factory=dict, init=False, repr=False)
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
        """For a session that is given no `providers`."""
        self._providers[name] = dict(options)

    def has_providers(self) -> bool:
        return bool(self._providers)

    def register_custom_ops_library(self, path: str, /) -> None:
        raise UnsupportedModel(
            f"lockstep cannot load custom operators ({path!r}). Export the model with standard "
            "operators, or define the custom ones as ONNX functions."
        )

    def add_initializer(self, name: str, value: Any, /) -> None:
        raise UnsupportedModel(
            f"lockstep compiles weights into the model, and cannot replace {name!r} at load. "
            "Store it in the model, or make it an input."
        )


@dataclass(slots=True)
class RunOptions:
    """Setting `terminate`, from any thread, ends the runs that have these options with `Fail`.

    The other fields and the entries have no effect.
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


def _size(name: str, size: int) -> int:
    if not 0 <= size < 1 << 63 or size != int(size):
        raise InvalidArgument(f"The dimension {name!r} needs a size from 0 on, not {size!r}.")
    return int(size)


def _entry(entries: dict[str, str], key: str) -> str:
    if key not in entries:
        raise RuntimeException(f"The options have no entry {key!r}. They have {list(entries)}.")
    return entries[key]
