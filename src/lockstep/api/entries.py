"""onnxruntime's config entries, sorted by what lockstep does with them."""

from __future__ import annotations

import difflib
import fnmatch
import logging

from lockstep.errors import UnsupportedModel

# Names the rewrites and fusions to leave out, separated by `;` or `,`.
DISABLED_RULES = "optimization.disable_specified_optimizers"
DATA_FOLDER = "session.model_external_initializers_file_folder_path"
CPU_ARENA = "session.enable_cpu_mem_arena"
# Names the devices whose memory a run frees, such as `cpu:0;gpu:0`.
ARENA_SHRINKAGE = "memory.enable_memory_arena_shrinkage"
NO_CPU = "session.disable_cpu_ep_fallback"
SAVED_DATA_FILE = "session.optimized_model_external_initializers_file_name"
SAVED_DATA_THRESHOLD = "session.optimized_model_external_initializers_min_size_in_bytes"

IN_EFFECT = (
    DISABLED_RULES,
    NO_CPU,
    SAVED_DATA_FILE,
    SAVED_DATA_THRESHOLD,
    DATA_FOLDER,
    CPU_ARENA,
    ARENA_SHRINKAGE,
)

# Each entry with the value that is refused, and what to do instead.
REFUSED = {
    "session.load_model_format": ("ORT", "Load the .onnx file that it was converted from"),
    "session.save_model_format": ("ORT", "Save an .onnx file, or use `lockstep build`"),
    "session.gqa_value_layout": ("BNHS", "Feed the value cache as the model declares it"),
    "ep.context_enable": ("1", "`lockstep build` writes a compiled model"),
}

# Patterns for the entries that leave the meaning of a run as it is, by what they steer.
WITHOUT_EFFECT = (
    # Approximations
    "mlas.*",
    "optimization.enable_cast_chain_elimination",
    "optimization.enable_gelu_approximation",
    "session.*qdq*",
    "session.enable_dq_matmulnbits_fusion",
    "session.set_denormal_as_zero",
    "session.x64quantprecision",
    # The optimizer
    "optimization.constant_folding_max_output_size_in_bytes",
    "optimization.minimal_build_optimizations",
    "session.*prepack*",
    "session.disable_aot_function_inlining",
    "session.enable_saved_runtime_optimizations",
    "session.function_expansion_*",
    "session.graph_optimization*",
    "session.kernel_dispatch_policy",
    # Threads
    "session.dynamic_block_base",
    "session.execution_mode",
    "session.force_spinning_stop",
    "session.inter_op*",
    "session.intra_op*",
    "session.use_deterministic_compute",
    "session.use_per_session_threads",
    # Memory
    "session.enable_mem_pattern",
    "session.external_data_loader.*",
    "session.max_shape_override",
    "session.use_*_directly",
    "session.use_*_for_initializers",
    "session.use_env_allocators",
    "session.use_memory_mapped_ort_model",
    # Placement
    "session.*layer_assignment*",
    "session.*moe*",
    "session.disable_model_compile",
    "session.fail_on_suboptimal_compiled_model",
    "session.node_partition_config_file",
    "session.resource_cuda_partitioning_settings",
    # Diagnostics
    "session.allow_released_opsets_only",
    "session.collect_node_memory_stats_to_file",
    "session.debug_layout_transformation",
    "session.enable_profiling",
    "session.log_*",
    "session.record_ep_graph_assignment_info",
    "session.strict_*",
)

# Keys elsewhere belong to other providers, or to the application.
_CORE_NAMESPACES = ("session.", "optimization.", "memory.")

_log = logging.getLogger("lockstep")


def check_entry(key: str, value: str) -> None:
    """Refuses what would change the meaning, and warns of what may be a slip of the pen."""
    if not (isinstance(key, str) and isinstance(value, str)):
        raise TypeError(f"An entry's key and value are text, not {key!r} and {value!r}.")
    if key in REFUSED:
        refused, advice = REFUSED[key]
        if value == refused:
            raise UnsupportedModel(f"lockstep does not support {key}={value}. {advice}.")
    elif key.startswith(_CORE_NAMESPACES) and not _is_known(key):
        nearest = difflib.get_close_matches(key, [*IN_EFFECT, *REFUSED], 1, 0.85)
        question = f" Did you mean {nearest[0]!r}?" if nearest else ""
        _log.warning("lockstep does not know the entry %r, and ignores it.%s", key, question)


def _is_known(key: str) -> bool:
    return key in IN_EFFECT or any(fnmatch.fnmatchcase(key, x) for x in WITHOUT_EFFECT)
