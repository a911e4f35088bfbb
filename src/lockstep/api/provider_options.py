"""The options that each provider takes. As in onnxruntime, every value is read as text."""

from __future__ import annotations

import difflib
import os
from collections.abc import Collection, Mapping
from typing import Any

from lockstep.errors import InvalidArgument
from lockstep.program.shapes import ShapeRange, parse_shapes
from lockstep.program.target import CPU_PRECISIONS, PRECISIONS

CPU, CUDA = "CPUExecutionProvider", "CUDAExecutionProvider"
TENSORRT = "TensorrtExecutionProvider"

NO_LIMIT = (1 << 64) - 1

# onnxruntime's options that are accepted, and have no meaning here.
IGNORED_PROVIDER_OPTIONS = {
    CPU: ("arena_extend_strategy", "use_arena"),
    CUDA: (
        "arena_extend_strategy",
        "cudnn_conv1d_pad_to_nc1d",
        "cudnn_conv_algo_search",
        "cudnn_conv_use_max_workspace",
        "do_copy_in_default_stream",
        "enable_cuda_graph",
        "enable_cudnn",
        "enable_skip_layer_norm_strict_mode",
        "external_data_loader_reading_threads",
        "fuse_conv_bias",
        "gpu_external_alloc",
        "gpu_external_empty_cache",
        "gpu_external_free",
        "has_user_compute_stream",
        "prefer_nhwc",
        "sdpa_kernel",
        "tunable_op_enable",
        "tunable_op_max_tuning_duration_ms",
        "tunable_op_tuning_enable",
        "use_ep_level_unified_stream",
    ),
    TENSORRT: (
        "has_user_compute_stream",
        "trt_auxiliary_streams",
        "trt_build_heuristics_enable",
        "trt_builder_optimization_level",
        "trt_context_memory_sharing_enable",
        "trt_cuda_graph_enable",
        "trt_detailed_build_log",
        "trt_dla_core",
        "trt_dump_subgraphs",
        "trt_engine_decryption_lib_path",
        "trt_engine_hw_compatible",
        "trt_ep_context_embed_mode",
        "trt_ep_context_file_path",
        "trt_force_sequential_engine_build",
        "trt_force_timing_cache",
        "trt_int8_use_native_calibration_table",
        "trt_layer_norm_fp32_fallback",
        "trt_max_partition_iterations",
        "trt_max_workspace_size",
        "trt_min_subgraph_size",
        "trt_onnx_model_folder_path",
        "trt_sparsity_enable",
        "trt_tactic_sources",
        "trt_timing_cache_enable",
        "trt_timing_cache_path",
    ),
}

# These keep plain weights out of a cached engine, and lockstep's engines always hold them.
_CONCEALING = ("trt_engine_decryption_enable", "trt_weight_stripped_engine_enable")
# What the precisions `fp16` and `bf16` narrow.
_PRODUCTS = frozenset(("Attention", "Conv", "ConvTranspose", "Einsum", "Gemm", "MatMul"))
_PROFILE = tuple(f"trt_profile_{bound}_shapes" for bound in ("min", "opt", "max"))
_TEXTS = {
    TENSORRT: (
        "trt_engine_cache_path",
        "trt_engine_cache_prefix",
        "trt_extra_plugin_lib_paths",
        "trt_int8_calibration_table_name",
        "trt_op_types_to_exclude",
        *_PROFILE,
    )
}
# Options take precedence over these.
_VARIABLES = {
    TENSORRT: {
        "trt_fp16_enable": "ORT_TENSORRT_FP16_ENABLE",
        "trt_int8_enable": "ORT_TENSORRT_INT8_ENABLE",
        "trt_int8_calibration_table_name": "ORT_TENSORRT_INT8_CALIBRATION_TABLE_NAME",
        "trt_engine_cache_enable": "ORT_TENSORRT_ENGINE_CACHE_ENABLE",
        "trt_engine_cache_path": "ORT_TENSORRT_CACHE_PATH",
        "trt_engine_decryption_enable": "ORT_TENSORRT_ENGINE_DECRYPTION_ENABLE",
    }
}

_NUMBERS = {
    TENSORRT: ("device_id", "user_compute_stream"),
    CPU: ("threads",),
    CUDA: ("device_id", "gpu_mem_limit", "gpu_device_mem_limit", "user_compute_stream"),
}
_FLAGS = {
    CPU: (),
    CUDA: ("use_tf32", "use_tensor_cores"),
    TENSORRT: (
        "use_tensor_cores",
        "trt_fp16_enable",
        "trt_bf16_enable",
        "trt_int8_enable",
        "trt_engine_cache_enable",
        "trt_dla_enable",
        "trt_dump_ep_context_model",
        *_CONCEALING,
    ),
}

# Programs read some ignored options back, to learn how the provider manages memory.
_DEFAULTS = {
    CPU: {},
    TENSORRT: {
        "device_id": "0",
        "user_compute_stream": "0",
        "use_tensor_cores": "1",
        "trt_fp16_enable": "0",
        "trt_engine_cache_enable": "0",
        "trt_engine_cache_path": "",
    },
    CUDA: {
        "device_id": "0",
        "gpu_mem_limit": str(NO_LIMIT),
        "use_tf32": "0",
        "use_tensor_cores": "1",
        "user_compute_stream": "0",
        "enable_cuda_graph": "0",
        "gpu_external_alloc": "0",
        "gpu_external_empty_cache": "0",
        "gpu_external_free": "0",
    },
}


def checked_options(provider: str, given: Mapping[str, Any]) -> dict[str, str]:
    """A provider's options as text, checked and with their defaults. A flag is 0 or 1."""
    numbers, flags, known = _NUMBERS[provider], _FLAGS[provider], _names(provider)
    if provider == CPU:
        # Programs pass one set of options to whichever provider they have found.
        given = {name: x for name, x in given.items() if name in known or name not in _names(CUDA)}
    options = dict(_DEFAULTS[provider])
    variables = _VARIABLES.get(provider, {})
    inherited = {name: os.environ[x] for name, x in variables.items() if os.environ.get(x)}
    for name, value in {**inherited, **given}.items():
        require_known(f"option of {provider}", name, known)
        text = str(value)
        if name in flags:
            text = {"false": "0", "true": "1"}.get(text.lower(), text)
            if text not in ("0", "1"):
                raise InvalidArgument(f"The option {name} must be 0 or 1, not {value!r}.")
        elif name in numbers and not (text.isdecimal() and int(text) <= NO_LIMIT):
            raise InvalidArgument(
                f"The option {name} must be a whole number from 0 on, not {value!r}."
            )
        options[name] = text
    choices = CPU_PRECISIONS if provider == CPU else PRECISIONS
    require_known(f"precision of {provider}", precision_of(options), choices)
    _refuse_unsupported(options)
    profile_of(options)
    return options


def _names(provider: str) -> tuple[str, ...]:
    effective = ("precision", *_TEXTS.get(provider, ()), *_NUMBERS[provider], *_FLAGS[provider])
    return (*effective, *IGNORED_PROVIDER_OPTIONS[provider])


def _refuse_unsupported(options: Mapping[str, str]) -> None:
    if options.get("trt_dump_ep_context_model") == "1":
        raise InvalidArgument(
            "lockstep does not support trt_dump_ep_context_model. `lockstep build` writes a "
            "compiled model."
        )
    for name in _CONCEALING:
        if options.get(name) == options.get("trt_engine_cache_enable") == "1":
            raise InvalidArgument(
                f"lockstep does not support {name}: the cached engine would hold the plain "
                "weights. Leave out that option, or trt_engine_cache_enable."
            )
    excluded = _PRODUCTS.intersection(options.get("trt_op_types_to_exclude", "").split(","))
    if excluded and (precision := precision_of(options)) in ("fp16", "bf16"):
        raise InvalidArgument(
            f"trt_op_types_to_exclude cannot keep {', '.join(sorted(excluded))} out of "
            f"{precision}. Use fp32, or an engine from `lockstep build --precision fp16 --inputs`, "
            "whose nodes stay in float32 where they would overflow."
        )
    if options.get("trt_extra_plugin_lib_paths"):
        raise InvalidArgument(
            "lockstep cannot load TensorRT's plugins. Leave out trt_extra_plugin_lib_paths, and "
            "add those operators as docs/own-operators.md shows."
        )


def precision_of(options: Mapping[str, str], default: str = "fp32") -> str:
    for narrow in ("bf16", "fp16"):
        if options.get(f"trt_{narrow}_enable") == "1":
            default = narrow
    return options.get("precision", "tf32" if options.get("use_tf32") == "1" else default)


def profile_of(options: Mapping[str, str]) -> ShapeRange:
    texts = [options.get(name, "") for name in _PROFILE]
    if any(texts) and not all(texts):
        raise InvalidArgument(f"Give all of {', '.join(_PROFILE)}, or none.")
    return ShapeRange.of(*(parse_shapes(text) if text else None for text in texts))


def require_known(what: str, name: str, known: Collection[str]) -> None:
    if name not in known:
        raise InvalidArgument(describe_unknown(what, name, known))


def describe_unknown(what: str, name: str, known: Collection[str]) -> str:
    lowered = {choice.lower(): choice for choice in known}
    nearest = difflib.get_close_matches(str(name).lower(), lowered, 1, 0.75)
    advice = (
        f"Did you mean {lowered[nearest[0]]!r}?" if nearest else f"Choose from {', '.join(known)}."
    )
    return f"{name!r} is no {what} in lockstep. {advice}"
