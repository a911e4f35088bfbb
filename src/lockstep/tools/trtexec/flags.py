"""trtexec's flags from version 8 to 11, sorted by what lockstep does with them."""

from __future__ import annotations

import difflib
from collections.abc import Sequence
from dataclasses import dataclass, field

from lockstep.errors import InvalidArgument

# A name with `=` takes a value.
SUPPORTED = {
    "onnx=FILE": "The model to build",
    "saveEngine=FILE": "Write the engine",
    "loadEngine=FILE": "Read an engine that lockstep built",
    "on=cuda|cpu": "The device, by default cuda. This flag is lockstep's own",
    "operators=FILE": "A Python file that adds operators. This flag is lockstep's own",
    "device=N": "The GPU's number",
    "minShapes=SPEC": "The smallest input shapes, as in x:1x3x224x224,'y:0':scalar",
    "optShapes=SPEC": "The usual input shapes. Alone, they set all three",
    "maxShapes=SPEC": "The largest input shapes",
    "profile=N": "Start another set of the three shape flags",
    "fp16": "Compute in fp16",
    "bf16": "Compute in bf16, unless --fp16 is given too",
    "int8": "Quantize to int8 by --calib, unless the model has scales of its own",
    "fp8": "Likewise to fp8",
    "int4": "Likewise the weights to int4",
    "calib=PATH": "A calibration table, or a folder of feeds to calibrate on",
    "best": "--fp16, and with --calib also --int8",
    "stronglyTyped": "Take every type from the model, even with --fp16",
    "builderOptimizationLevel=N": "4 and 5 tune for the opt shapes",
    "inputIOFormats=TYPE:chw,...": "Only the model's own types",
    "outputIOFormats=TYPE:chw,...": "Only the model's own types",
    "skipInference": "Build or load, and exit",
    "shapes=SPEC": "The input shapes of the run",
    "useProfile=N": "Run with the opt shapes of that set",
    "loadInputs=NAME:FILE,...": "Raw input files. Other inputs get seeded data",
    "warmUp=MS": "Milliseconds of untimed runs, by default 200",
    "duration=S": "The least seconds to measure, by default 3. -1 runs until Ctrl-C",
    "iterations=N": "The least runs to measure, by default 10",
    "idleTime=MS": "Milliseconds between runs",
    "infStreams=N": "Concurrent CUDA streams",
    "noDataTransfers": "Leave out the copies to and from the GPU",
    "loadRefOutputs=NAME:FILE,...": "Raw files to check the outputs against",
    "accuracyThreshold=X": "The largest loss that passes",
    "accuracyAlgorithm=l0|l1|l2|lInf|cos": "The loss, by default l0",
    "atol=X": "The absolute tolerance of l0, by default 1e-5",
    "rtol=X": "The relative tolerance of l0, by default 1e-5",
    "verbose": "Log more",
    "percentile=P,...": "The percentiles of the summary, by default 90,95,99",
    "avgRuns=N": "Runs for each line of the trace, by default 10",
    "dumpOutput": "Print the outputs",
    "exportOutput=FILE": "Write the outputs as JSON",
    "exportTimes=FILE": "Write each run's times as JSON",
    "dumpProfile": "Print each kernel's time",
    "exportProfile=FILE": "Write each kernel's time as JSON",
    "dumpLayerInfo": "Print the kernels",
    "exportLayerInfo=FILE": "Write the kernels as JSON",
    "profilingVerbosity=LEVEL": "With detailed, the kernels' kinds and nodes too",
}
_ALIASES = {"buildOnly": "skipInference", "streams": "infStreams", "nvtxMode": "profilingVerbosity"}
# Whether these change the result depends on their values.
_JUDGED = ("precisionConstraints=", "layerPrecisions=", "layerOutputTypes=", "sparsity=")
# lockstep always does what these ask for.
_GRANTED = (
    *("noTF32", "explicitBatch", "useCudaGraph", "useSpinWait", "includeDataTransfers"),
    *("separateProfileRun", "exposeDMA", "versionCompatible", "vc", "hardwareCompatibilityLevel="),
)
# These steer NVIDIA's builder or runtime, and leave the result as it is.
_WITHOUT_EFFECT = (
    *("workspace=", "memPoolSize=", "timingCacheFile=", "noBuilderCache", "noCompilationCache"),
    *("errorOnTimingCacheMiss", "minTiming=", "avgTiming=", "tacticSources=", "heuristic"),
    *("maxTactics=", "maxAuxStreams=", "preview=", "tilingOptimizationLevel=", "l2LimitForTiling="),
    *("directIO", "allowGPUFallback", "refit", "dumpRefit", "timeRefit", "timeDeserialize"),
    *("excludeLeanRuntime", "useRuntime=", "leanDLLPath=", "tempdir=", "tempfileControls="),
    *("nativeInstanceNorm", "ni", "pluginInstanceNorm", "pi", "ignoreParsedPluginLibs"),
    *("allowWeightStreaming", "weightStreamingBudget=", "allocationStrategy=", "monitorMemory"),
    *("persistentCacheRatio=", "useManagedMemory", "threads", "sleepTime=", "asyncFileReader"),
    *("noCudaGraph", "noSpinWait", "dumpOptimizationProfile", "calibProfile="),
    *("minShapesCalib=", "optShapesCalib=", "maxShapesCalib="),
)
# Each reason for a refusal, with its flags.
_REFUSED_IN_A_BUILD = {
    "An engine always holds its weights": "stripWeights stripAllWeights weightless",
    "Export the model to ONNX, and give it as --onnx": "uff uffInput uffNHWC deploy model output",
    "To build for other hardware, use `lockstep build --target`": "runtimePlatform",
}
_REFUSED = {
    "lockstep loads no TensorRT plugins. Define the operator in a file for --operators": (
        "plugins staticPlugins dynamicPlugins setPluginsToSerialize"
    ),
    "lockstep does not run on a DLA": "useDLACore buildDLAStandalone layerDeviceTypes",
    "lockstep has no safety-certified runtime": "safe consistency restricted",
    "An ONNX model's batch is a dimension. Give it with --shapes": "batch maxBatch",
    "To look inside a model, use `lockstep compare`": (
        "markDebug markUnfusedTensorsAsDebugTensors saveDebugTensors saveAllDebugTensors"
    ),
    "Use --exportOutput, or `lockstep run --output`": "dumpRawBindingsToFile",
    "Use `lockstep inspect`": "getPlanVersionOnly",
    "Run once for each pair of --loadInputs and --loadRefOutputs": "refPair",
}
_SHAPE_FLAGS = ("minShapes", "optShapes", "maxShapes")
_LISTS = ("shapes", "loadInputs", "loadRefOutputs")


def _takes_value(spellings: Sequence[str]) -> dict[str, bool]:
    return {x.partition("=")[0]: "=" in x for x in spellings}


def _by_name(groups: dict[str, str]) -> dict[str, str]:
    return {name: reason for reason, names in groups.items() for name in names.split()}


@dataclass
class Flags:
    """A command line's flags.

    `values` is empty for a switch. `profiles` has the shape flags of each numbered set.
    """

    values: dict[str, str] = field(default_factory=dict)
    profiles: dict[str, dict[str, str]] = field(default_factory=dict)
    ignored: list[str] = field(default_factory=list)


def read_flags(words: Sequence[str]) -> Flags:
    """Refuses by name what is unknown, or is unsupported and would change the result."""
    known = _takes_value([*SUPPORTED, *_JUDGED, *_GRANTED, *_WITHOUT_EFFECT])
    refused, in_a_build = _by_name(_REFUSED), _by_name(_REFUSED_IN_A_BUILD)
    is_loading = any(word.startswith("--loadEngine=") for word in words)
    flags, profile = Flags(), "0"
    for word in words:
        written, has_value, value = word.removeprefix("--").partition("=")
        name = _ALIASES.get(written, written)
        if not word.startswith("--"):
            raise InvalidArgument(f"{word!r} is no flag. Write flags as --onnx=model.onnx.")
        if name in in_a_build and is_loading:
            flags.ignored.append(name)
            continue
        if reason := refused.get(name) or in_a_build.get(name):
            raise InvalidArgument(f"--{name} is not supported. {reason}.")
        if name not in known:
            raise InvalidArgument(
                f"--{name} is no flag that lockstep knows. {_advice(name, known)}"
            )
        if known[name] and not value:
            raise InvalidArgument(f"--{written} needs a value. Attach it, as in --{written}=VALUE.")
        if has_value and not known[name]:
            raise InvalidArgument(f"--{written} takes no value, but has {value!r}. Leave that out.")
        if name == "profile":
            profile = value
        elif name in _SHAPE_FLAGS:
            _append(flags.profiles.setdefault(profile, {}), name, value)
        elif name in _LISTS:
            _append(flags.values, name, value)
        else:
            flags.values[name] = value
    flags.ignored += [name for name in flags.values if name in _takes_value(_WITHOUT_EFFECT)]
    return flags


def _append(values: dict[str, str], name: str, value: str) -> None:
    values[name] = f"{values[name]},{value}" if name in values else value


def _advice(name: str, known: dict[str, bool]) -> str:
    nearest = difflib.get_close_matches(name, known, 1, 0.75)
    return f"Did you mean --{nearest[0]}?" if nearest else "See `lockstep trtexec --help`."
