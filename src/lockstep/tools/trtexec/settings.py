"""What a trtexec command line asks for."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from lockstep.errors import InvalidArgument
from lockstep.tools.trtexec.accuracy import LOSSES, Accuracy
from lockstep.tools.trtexec.flags import Flags, read_flags
from lockstep.tools.trtexec.measuring import Pace

_EXPORTS = ("exportOutput", "exportTimes", "exportProfile", "exportLayerInfo")
_MOST_STREAMS = 64
_A_DAY_MS = 86_400_000


@dataclass(frozen=True)
class Settings:
    """A parsed command line. `given` has every flag's text, for switches and what needs the model.

    `profiles` holds the shape flags of each set, the chosen one first.
    """

    given: Mapping[str, str]
    profiles: Sequence[Mapping[str, str]]
    device: str
    gpu: int
    precision: str
    quantized_types: Sequence[str]
    tune: bool
    pace: Pace
    accuracy: Accuracy | None
    percentiles: Sequence[float]
    averaged_runs: int
    warnings: Sequence[str]

    def path(self, flag: str) -> Path | None:
        return Path(self.given[flag]) if flag in self.given else None


def parse_settings(words: Sequence[str]) -> Settings:
    flags = read_flags(words)
    given = flags.values
    if "onnx" not in given and "loadEngine" not in given:
        raise InvalidArgument("There is no model. Give --onnx=FILE or --loadEngine=FILE.")
    if "loadEngine" in given and "saveEngine" in given:
        raise InvalidArgument("--loadEngine and --saveEngine exclude each other. Keep one.")
    if "loadEngine" in given and "onnx" in given:
        if given.keys() & {"refit", "timeRefit"}:
            raise InvalidArgument(
                "lockstep cannot refit an engine with the weights of --onnx. Leave out "
                "--loadEngine, to build a new one."
            )
        flags.ignored.append("onnx")
    for flag in ("saveEngine", *_EXPORTS):
        if flag in given and (Path(given[flag]).is_dir() or not Path(given[flag]).parent.is_dir()):
            raise InvalidArgument(f"--{flag}={given[flag]} must name a file in an existing folder.")
    device, warnings = _choice(given, "on", ("cuda", "cpu")), list[str]()
    quantized_types = _quantized_types(flags)
    precision = _precision(flags, device, warnings)
    percentiles = given.get("percentile", "90,95,99").split(",")
    if flags.ignored:
        names = ", ".join(f"--{name}" for name in dict.fromkeys(flags.ignored))
        warnings.append(f"These flags have no effect here: {names}.")
    return Settings(
        given,
        _profiles(flags),
        device,
        _whole(given, "device", 0),
        precision,
        quantized_types,
        _whole(given, "builderOptimizationLevel", 3, most=5) > 3,
        _pace(given, device),
        _accuracy(given),
        [_number({"percentile": text}, "percentile", 0, most=100) for text in percentiles],
        _whole(given, "avgRuns", 10, least=1),
        warnings,
    )


def _quantized_types(flags: Flags) -> list[str]:
    given = flags.values
    types: list[str] = [name for name in ("int8", "fp8", "int4") if name in given]
    if "loadEngine" in given or "stronglyTyped" in given:
        flags.ignored += [*types, *given.keys() & {"calib"}]
        return []
    if "calib" in given and not types:
        if "best" not in given:
            raise InvalidArgument("--calib needs a type to quantize to. Add --int8 or --fp8.")
        return ["int8"]
    return types


def _precision(flags: Flags, device: str, warnings: list[str]) -> str:
    given = flags.values
    narrowing = [name for name in ("fp16", "best", "bf16") if name in given]
    layered = [name for name in ("layerPrecisions", "layerOutputTypes") if name in given]
    if "loadEngine" in given:
        flags.ignored += [*narrowing, *layered, *given.keys() & {"sparsity"}]
        return "fp32"
    if _choice(given, "sparsity", ("disable", "enable", "force")) == "force":
        raise InvalidArgument("--sparsity=force is not supported: lockstep never prunes weights.")
    if "stronglyTyped" in given:
        flags.ignored += narrowing
        narrowing = []
    precision = "bf16" if narrowing == ["bf16"] else "fp16" if narrowing else "fp32"
    if precision == "fp16" and device == "cpu":
        raise InvalidArgument(f"--{narrowing[0]} needs the GPU. Leave out that, or --on=cpu.")
    if "best" in narrowing and "calib" not in given:
        warnings.append("--best means fp16 here, as int8 needs the scales of --calib.")
    if _choice(given, "precisionConstraints", ("none", "prefer", "obey")) == "none":
        flags.ignored += layered
    else:
        for name in layered:
            types = {entry.rpartition(":")[2] for entry in given[name].split(",")}
            if narrowing or types != {"fp32"}:
                raise InvalidArgument(
                    f"--{name} is not supported. With --fp16 and --loadInputs, lockstep itself "
                    "finds the nodes that would overflow, and keeps them in fp32."
                )
    return precision


def _profiles(flags: Flags) -> list[dict[str, str]]:
    chosen = str(_whole(flags.values, "useProfile", 0))
    if "loadEngine" in flags.values:
        if chosen != "0" and chosen not in flags.profiles and "shapes" not in flags.values:
            raise InvalidArgument(
                f"--useProfile={chosen} needs --shapes, since an engine keeps one range of shapes."
            )
    elif chosen not in (flags.profiles or ["0"]):
        raise InvalidArgument(f"There are no shapes for profile {chosen}. Check --useProfile.")
    return [flags.profiles[x] for x in sorted(flags.profiles, key=lambda x: x != chosen)]


def _pace(given: Mapping[str, str], device: str) -> Pace:
    streams = _whole(given, "infStreams", 1, least=1, most=_MOST_STREAMS)
    if streams > 1 and device == "cpu":
        raise InvalidArgument("--infStreams needs the GPU. Leave out that, or --on=cpu.")
    return Pace(
        _number(given, "warmUp", 200) / 1000,
        math.inf if given.get("duration") == "-1" else _number(given, "duration", 3),
        _whole(given, "iterations", 10),
        _number(given, "idleTime", 0, most=_A_DAY_MS) / 1000,
        streams,
        "noDataTransfers" not in given,
    )


def _accuracy(given: Mapping[str, str]) -> Accuracy | None:
    if ("loadRefOutputs" in given) != ("accuracyThreshold" in given):
        raise InvalidArgument("--loadRefOutputs and --accuracyThreshold need each other.")
    if "loadRefOutputs" not in given:
        return None
    if "skipInference" in given:
        raise InvalidArgument("--loadRefOutputs needs a run. Leave out --skipInference.")
    return Accuracy(
        _choice(given, "accuracyAlgorithm", LOSSES),
        _number(given, "accuracyThreshold", 0),
        _number(given, "atol", 1e-5),
        _number(given, "rtol", 1e-5),
    )


def _choice(given: Mapping[str, str], flag: str, choices: Sequence[str]) -> str:
    """A flag's value among the `choices`, of which the first is the default."""
    value = given.get(flag, choices[0])
    if value not in choices:
        raise InvalidArgument(f"--{flag} must be one of {', '.join(choices)}, not {value!r}.")
    return value


def _number(
    given: Mapping[str, str], flag: str, default: float, least: float = 0, most: float = math.inf
) -> float:
    try:
        number = float(given.get(flag, default))
    except ValueError:
        number = math.nan
    if not (math.isfinite(number) and least <= number <= most):
        end = "on" if most == math.inf else f"to {most}"
        raise InvalidArgument(f"--{flag} must be a number from {least} {end}, not {given[flag]!r}.")
    return number


def _whole(
    given: Mapping[str, str], flag: str, default: int, least: int = 0, most: float = math.inf
) -> int:
    number = _number(given, flag, default, least, most)
    if not number.is_integer():
        raise InvalidArgument(f"--{flag} must be a whole number, not {given[flag]!r}.")
    return int(number)
