"""Turns the C library's lists of settings into options and providers."""

from __future__ import annotations

import os
import re
from collections.abc import Iterator

from lockstep.api.options import RunOptions, SessionOptions
from lockstep.api.provider_options import CPU, CUDA, TENSORRT, checked_options, require_known
from lockstep.api.providers import get_available_providers
from lockstep.api.values import OrtValue
from lockstep.errors import DeviceError, InvalidArgument
from lockstep.native import interface as c
from lockstep.native.values import read
from lockstep.program.target import PRECISIONS

DEVICE_VARIABLE, PRECISION_VARIABLE = "LOCKSTEP_DEVICE", "LOCKSTEP_PRECISION"

Providers = dict[str, dict[str, str]]


def _each(settings: c.Settings) -> Iterator[tuple[str, str, str, int]]:
    for x in settings.items[: settings.count]:
        yield c.decoded(x.group), c.decoded(x.key), c.decoded(x.text), x.tensor


def session_options(settings: c.Settings) -> tuple[SessionOptions, Providers]:
    options, providers = SessionOptions(), Providers()
    for group, key, text, address in _each(settings):
        tensor = OrtValue(read(c.Value.from_address(address)) if address else None)
        match group:
            case c.FIELD:
                is_text = isinstance(getattr(options, key), str)
                setattr(options, key, text if is_text else int(text))
            case c.ENTRY:
                options.add_session_config_entry(key, text)
            case "size by name":
                options.add_free_dimension_override_by_name(key, int(text))
            case "size by denotation":
                options.add_free_dimension_override_by_denotation(key, int(text))
            case "initializer":
                options.add_initializer(key, tensor)
            case "external initializer":
                options.add_external_initializers([key], [tensor])
            case "file":
                content = tensor.numpy()
                options.add_external_initializers_from_files_in_memory(
                    [key], [content], [content.size]
                )
            case c.PROVIDER:
                providers[key] = {}
            case provider:
                providers[provider][key] = text
    return options, _as_environment_says(providers)


def _as_environment_says(providers: Providers) -> Providers:
    """For programs that offer no choice of the device or the precision."""
    if device := os.environ.get(DEVICE_VARIABLE):
        providers = _providers_for(device, providers)
    if precision := os.environ.get(PRECISION_VARIABLE):
        require_known(f"value of {PRECISION_VARIABLE}", precision, PRECISIONS)
        providers = providers or {CPU: {}}
        next(iter(providers.values()))["precision"] = precision
    return providers


def _providers_for(device: str, given: Providers) -> Providers:
    if device == "cpu":
        return {CPU: given.get(CPU, {})}
    if not (match := re.fullmatch(r"cuda(?::([0-9]+))?", device)):
        raise InvalidArgument(f"{DEVICE_VARIABLE} must be cpu, cuda or cuda:N, not {device!r}.")
    name = next((name for name in given if name in (TENSORRT, CUDA)), CUDA)
    return {name: given.get(name, {}) | ({"device_id": match[1]} if match[1] else {})}


def check_provider(name: str, settings: c.Settings) -> None:
    checked_options(name, {key: text for _, key, text, _ in _each(settings)})
    is_needed = name != CPU and not os.environ.get(DEVICE_VARIABLE)
    if is_needed and name not in get_available_providers():
        raise DeviceError(f"{name} needs a GPU, and none is usable. `lockstep doctor` says why.")


class HostRunOptions(RunOptions):
    """Run options in C's memory, where another thread may set `terminate` during the run."""

    def __init__(self, address: int) -> None:
        self._options = c.RunOptions.from_address(address)
        settings = _each(self._options.settings) if self._options.settings.count else ()
        self._entries = {key: text for group, key, text, _ in settings if group == c.ENTRY}

    @property
    def terminate(self) -> bool:  # type: ignore[override]
        return bool(self._options.terminate)
