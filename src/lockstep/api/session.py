"""`InferenceSession`, with onnxruntime's names and signatures."""

from __future__ import annotations

import copy
import functools
import logging
import os
import re
import weakref
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import nullcontext
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from lockstep.api.background import Callback, run_in_background
from lockstep.api.binding import IOBinding
from lockstep.api.entries import ARENA_SHRINKAGE, CPU_ARENA, DATA_FOLDER, DISABLED_RULES, NO_CPU
from lockstep.api.environment import global_threads
from lockstep.api.logs import note_session, severity
from lockstep.api.options import GraphOptimizationLevel, RunOptions, SessionOptions
from lockstep.api.profiling import Profile
from lockstep.api.providers import (
    CPU,
    CUDA,
    TENSORRT,
    ProviderOptions,
    Providers,
    choose_provider,
    list_providers,
)
from lockstep.api.values import OrtValue
from lockstep.errors import InvalidArgument
from lockstep.models.feeds import host_feed
from lockstep.models.loading import take_over
from lockstep.models.runner import open_compiled
from lockstep.program.placement import Placement, placement_of
from lockstep.program.signature import Metadata, Port
from lockstep.program.target import Options
from lockstep.runtime.control import Control
from lockstep.store.source import Overrides, Source
from lockstep.threads import without_forks

_log = logging.getLogger("lockstep")

_IGNORED_KEYWORDS = ("enable_fallback", "read_config_from_model")


@dataclass(frozen=True)
class NodeArg:
    """An input or output of the model. A dimension is a number, a name or None."""

    name: str
    type: str
    shape: list[int | str | None]


def _node_arg(port: Port) -> NodeArg:
    return NodeArg(port.name, str(port.type), list(port.type.shape or ()))


def _threads(settings: SessionOptions) -> int:
    own = settings.use_per_session_threads
    return max(settings.intra_op_num_threads if own else global_threads(), 0)


def _has_arena(settings: SessionOptions) -> bool:
    return settings.enable_cpu_mem_arena and settings._entries.get(CPU_ARENA) != "0"


def _compile_options(settings: SessionOptions, precision: str) -> Options:
    return Options(
        precision,
        int(settings.graph_optimization_level) != GraphOptimizationLevel.ORT_DISABLE_ALL,
        tuple(sorted(set(re.findall(r"[^;,\s]+", settings._entries.get(DISABLED_RULES, ""))))),
        sizes_by_name=tuple(sorted(settings._by_name.items())),
        sizes_by_denotation=tuple(sorted(settings._by_denotation.items())),
    )


class InferenceSession:
    """A model compiled for one device. Many threads may call `run` at once."""

    # What loading makes, and a pickle therefore leaves out.
    _LOADED = ("_source", "_choice", "_runner", "_positions", "_profile")

    @without_forks()
    def __init__(
        self,
        path_or_bytes: str | bytes | os.PathLike[str],
        sess_options: SessionOptions | None = None,
        providers: Providers | None = None,
        provider_options: ProviderOptions | None = None,
        *,
        disabled_optimizers: Iterable[str] | None = None,
        **keywords: Any,
    ) -> None:
        if not isinstance(path_or_bytes, str | bytes | os.PathLike):
            raise TypeError(f"A model is a path or bytes, not a {type(path_or_bytes).__name__}.")
        if not isinstance(sess_options, SessionOptions | None):
            raise TypeError(f"sess_options must be lockstep's, not a {type(sess_options)}.")
        # Programs read onnxruntime's private attribute of this name.
        self._model_path = None if isinstance(path_or_bytes, bytes) else os.fspath(path_or_bytes)
        self._given = (
            path_or_bytes if isinstance(path_or_bytes, bytes) else Path(path_or_bytes).absolute()
        )
        self._settings = settings = copy.deepcopy(sess_options) or SessionOptions()
        if disabled_optimizers:
            rules = [settings._entries.get(DISABLED_RULES, ""), *disabled_optimizers]
            settings.add_session_config_entry(DISABLED_RULES, ";".join(filter(None, rules)))
        with severity(settings.log_severity_level):
            if unknown := [name for name in keywords if name not in _IGNORED_KEYWORDS]:
                _log.warning("InferenceSession has no argument %s, and ignores it.", unknown)
        folder = settings._entries.get(DATA_FOLDER)
        self._data_folder = Path(folder).absolute() if folder else None
        self._source = self.__open()
        providers = providers or list(settings._providers.items())
        if not providers and (engine := self._source.engine) and engine.device == "cuda":
            providers = [CUDA] if settings._entries.get(NO_CPU) == "1" else [CUDA, CPU]
        self.__start(list_providers(providers, provider_options))
        if path := settings.optimized_model_filepath:
            from lockstep.api.saving import save_model

            options = _compile_options(settings, self._choice.precision)
            save_model(self._source, Path(path), options, settings._entries)

    def __open(self) -> Source:
        settings = self._settings
        overrides = Overrides(self._data_folder, settings._files, settings._initializers)
        return Source(
            self._given,
            overrides,
            is_trusted=settings.allow_engine_code,
            operators=settings._operators,
        )

    @property
    def _digest(self) -> str:
        """The digest of the bytes that were loaded."""
        return self._source.digest

    def __start(self, listed: dict[str, dict[str, str]]) -> None:
        settings = self._settings
        self._profile = Profile(settings.profile_file_prefix) if settings.enable_profiling else None
        with self._profile.span("session_initialization") if self._profile else nullcontext():
            self.__load(listed)
        if self._profile is not None:
            weakref.finalize(self, self._profile.rescue)

    def __controlled(
        self, run: Callable[[Any, Control], Any], argument: Any, options: RunOptions | None
    ) -> Any:
        control, profile = Control(options), self._profile
        if isinstance(options, RunOptions) and options._entries:
            kind = "cpu" if self._choice.device.name == "cpu" else "gpu"
            control.shrinks_arena = kind in options._entries.get(ARENA_SHRINKAGE, "")
        if profile is None:
            return run(argument, control)
        control.observer = profile.observe
        with profile.span("model_run"):
            return run(argument, control)

    @without_forks()
    def __load(self, listed: dict[str, dict[str, str]]) -> None:
        """Loads the model for these providers. Changes nothing if it fails."""
        if CPU in listed and self._settings._entries.get(NO_CPU) == "1":
            raise InvalidArgument(
                f"The entry {NO_CPU} forbids the CPU, but the providers are {list(listed)}. List "
                f"{CUDA} alone, or leave the entry out."
            )
        with severity(self._settings.log_severity_level):
            source, threads = self._source, _threads(self._settings)
            choice = choose_provider(listed, threads, source)
            choice.device.keeps_memory = choice.device.name != "cpu" or _has_arena(self._settings)
            options = _compile_options(self._settings, choice.precision)
            if TENSORRT in choice.providers:
                from lockstep.api.tensorrt import open_as_tensorrt

                if listed[TENSORRT].get("trt_int8_enable") == "1":
                    from lockstep.api.calibrated import in_int8

                    source = in_int8(source, listed[TENSORRT])
                runner = open_as_tensorrt(source, choice.device, options, listed[TENSORRT])
            else:
                runner = open_compiled(source, choice.device, options)
        if self._settings.verify:
            from lockstep.api.verification import VerifiedRunner

            runner = VerifiedRunner(
                runner.signature, runner.variants, source, choice.device, options
            )
        self._listed, self._choice, self._runner = listed, choice, runner
        self._positions = {port.name: i for i, port in enumerate(runner.signature.outputs)}
        note_session(self._model_path, choice.device.name, choice.precision)

    def __getstate__(self) -> dict[str, Any]:
        state = {name: x for name, x in vars(self).items() if name not in self._LOADED}
        # A stream's address means nothing in another process.
        state["_listed"] = {
            provider: {name: x for name, x in options.items() if name != "user_compute_stream"}
            for provider, options in self._listed.items()
        }
        return state | {"_pickled_digest": self._digest}

    @without_forks()
    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        self._source = self.__open()
        take_over(self._source)
        if self._digest != state["_pickled_digest"]:
            raise InvalidArgument(
                f"{self._source.subject} or its external data has changed since the session was "
                "made, so a copy of the session would give other answers. Restore the files, or "
                "make a new session."
            )
        self.__start(list_providers(list(self._listed.items()), None))

    def run(
        self,
        output_names: Sequence[str] | None,
        input_feed: Mapping[str, Any],
        run_options: RunOptions | None = None,
    ) -> list[Any]:
        """The named outputs, or all of them. The caller owns the returned arrays."""
        if output_names:
            positions = self.__positions_of(output_names)
        if self._settings.verify:
            input_feed = host_feed(input_feed)
        if run_options is None and self._profile is None:
            outputs = self._runner.run(input_feed)
        else:
            outputs = self.__controlled(self._runner.run, input_feed, run_options)
        if not output_names:
            return outputs
        chosen = [outputs[position] for position in positions]
        if len(set(positions)) < len(positions):
            return list(map(copy.deepcopy, chosen))
        return chosen

    def __positions_of(self, names: Sequence[str]) -> list[int]:
        if isinstance(names, str):
            raise InvalidArgument(f"output_names must be a list of names: [{names!r}].")
        try:
            return [self._positions[name] for name in names]
        except KeyError:
            unknown = [name for name in names if name not in self._positions]
            raise InvalidArgument(
                f"The model has no output {unknown}. It has {list(self._positions)}."
            ) from None

    def run_async(
        self,
        output_names: Sequence[str] | None,
        input_feed: Mapping[str, Any],
        callback: Callback,
        user_data: Any,
        run_options: RunOptions | None = None,
    ) -> None:
        """Runs in another thread, which calls `callback(outputs, user_data, error or "")`."""
        run = functools.partial(self.run, copy.copy(output_names), dict(input_feed), run_options)
        run_in_background(run, callback, user_data)

    def io_binding(self) -> IOBinding:
        return IOBinding(self)

    def run_with_iobinding(
        self, iobinding: IOBinding, run_options: RunOptions | None = None
    ) -> None:
        """Runs on the bound memory, and returns when the outputs are complete."""
        if run_options is None and self._profile is None:
            iobinding._run(self, None)
        else:
            self.__controlled(iobinding._run, self, run_options)

    def run_with_ort_values(
        self,
        output_names: Sequence[str] | None,
        input_dict_ort_values: Mapping[str, OrtValue],
        run_options: RunOptions | None = None,
    ) -> list[OrtValue]:
        """Like `run`, with the outputs on the host as `OrtValue`s."""
        ports = self._runner.signature.outputs
        chosen = [ports[i] for i in self.__positions_of(output_names)] if output_names else ports
        outputs = self.run(output_names, input_dict_ort_values, run_options)
        return [OrtValue(output, port.type) for output, port in zip(outputs, chosen, strict=True)]

    def end_profiling(self) -> str:
        """Writes the profile and returns its file's name, which is empty if none is being taken."""
        name = "" if self._profile is None else self._profile.write()
        self._profile = None
        return name

    def get_profiling_start_time_ns(self) -> int:
        return 0 if self._profile is None else self._profile.start_time_ns

    def get_inputs(self) -> list[NodeArg]:
        return [_node_arg(port) for port in self._runner.signature.inputs if not port.has_default]

    def get_overridable_initializers(self) -> list[NodeArg]:
        return [_node_arg(port) for port in self._runner.signature.inputs if port.has_default]

    def get_outputs(self) -> list[NodeArg]:
        return [_node_arg(port) for port in self._runner.signature.outputs]

    def get_modelmeta(self) -> Metadata:
        return copy.deepcopy(self._runner.signature.metadata)

    def get_session_options(self) -> SessionOptions:
        """A copy of the options. Changing it does not change the session."""
        return copy.deepcopy(self._settings)

    def get_providers(self) -> list[str]:
        """The providers in effect. The first is the one that runs the model."""
        return list(self._choice.providers)

    def get_provider_options(self) -> dict[str, dict[str, str]]:
        return {name: dict(options) for name, options in self._choice.providers.items()}

    def set_providers(
        self, providers: Providers | None = None, provider_options: ProviderOptions | None = None
    ) -> None:
        """Loads the model again, for these providers."""
        self.__load(list_providers(providers, provider_options))

    def disable_fallback(self) -> None:
        """Has no effect: a run that fails is never tried again on another provider."""

    def enable_fallback(self) -> None:
        """Has no effect: a run that fails raises its error."""

    def set_ep_dynamic_options(self, options: Mapping[str, str]) -> None:
        """Has no effect: these are hints on power and priority for other providers."""

    def placement(self) -> list[Placement]:
        """Every kernel and host step of the variant that ran last, with its original nodes."""
        return placement_of(self._runner.variants.recent[0].program, self._choice.device.name)
