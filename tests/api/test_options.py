"""Each option takes effect, is refused, or leaves the meaning of a run as it is."""

import gc
import json
import pkgutil
import re
from pathlib import Path

import numpy as np
import pytest
from support.sessions import PAIR

import lockstep
from lockstep import InferenceSession, InvalidArgument, RunOptions, SessionOptions
from lockstep.api import entries, providers

CPU, CUDA, TENSORRT = (f"{name}ExecutionProvider" for name in ("CPU", "CUDA", "Tensorrt"))
ROOT = Path(__file__).parents[2]


def options_with(key, value):
    options = SessionOptions()
    options.add_session_config_entry(key, value)
    return options


@pytest.mark.parametrize(
    ("key", "refused", "usual"),
    [
        ("session.load_model_format", "ORT", "ONNX"),
        ("session.save_model_format", "ORT", "ONNX"),
        ("session.gqa_value_layout", "BNHS", "BNSH"),
        ("ep.context_enable", "1", "0"),
    ],
)
def test_an_entry_that_would_change_the_meaning_is_refused(key, refused, usual):
    with pytest.raises(lockstep.UnsupportedModel, match=f"{key}={refused}"):
        options_with(key, refused)
    assert InferenceSession(PAIR, options_with(key, usual)).get_providers() == [CPU]


def test_only_unknown_entries_of_onnxruntimes_core_cost_a_warning(caplog):
    for key in ("session.disable_prepacking", "session.intra_op.allow_spinning", "ep.qnn.x", "own"):
        assert options_with(key, "1").get_session_config_entry(key) == "1"
    RunOptions().add_run_config_entry("gpu_graph_id", "1")
    assert not caplog.records
    options_with("session.disable_cpu_fallback", "1")
    assert "Did you mean 'session.disable_cpu_ep_fallback'" in caplog.text


def test_an_adapter_is_refused():
    with pytest.raises(lockstep.UnsupportedModel, match="LoRA"):
        RunOptions().add_active_adapter(object())


@pytest.mark.parametrize("listed", [None, [CPU], [CUDA, CPU]])
def test_the_cpu_can_be_forbidden(listed):
    with pytest.raises(InvalidArgument, match="forbids the CPU"):
        InferenceSession(PAIR, options_with("session.disable_cpu_ep_fallback", "1"), listed)


@pytest.mark.parametrize(
    "options",
    [
        {"trt_dump_ep_context_model": True},
        {"trt_engine_decryption_enable": True, "trt_engine_cache_enable": True},
        {"trt_weight_stripped_engine_enable": True, "trt_engine_cache_enable": True},
        {"trt_op_types_to_exclude": "NonZero,Conv", "trt_fp16_enable": True},
    ],
)
def test_options_of_tensorrt_that_cannot_be_kept_are_refused(options):
    with pytest.raises(InvalidArgument, match=next(iter(options))):
        providers.list_providers([(TENSORRT, options)], None)
    assert providers.list_providers([(TENSORRT, dict(list(options.items())[1:]))], None)


@pytest.mark.parametrize(
    "listed",
    [["Abacus", CPU], [CPU, "Abacus"], [("Abacus", {"beads": 1}), "DmlExecutionProvider", CPU]],
)
def test_an_unknown_provider_costs_one_warning(listed, caplog):
    assert InferenceSession(PAIR, None, listed).get_providers() == [CPU]
    (record,) = caplog.records
    assert "'Abacus' is no provider" in record.message and "runs on the CPU" in record.message


def test_the_cpu_passes_over_the_options_of_cuda():
    session = InferenceSession(PAIR, None, [CPU], [{"device_id": 0, "use_tf32": 1}])
    assert session.get_provider_options() == {CPU: {}}


def test_the_options_may_list_the_providers():
    options = SessionOptions()
    options.add_provider(CPU, {"threads": "1"})
    assert options.has_providers()
    assert InferenceSession(PAIR, options).get_provider_options() == {CPU: {"threads": "1"}}
    assert InferenceSession(PAIR, options, [CPU]).get_provider_options() == {CPU: {}}


def test_thread_counts(monkeypatch):
    asked, device = [], providers.CpuDevice
    monkeypatch.setattr(providers, "CpuDevice", lambda n, **more: asked.append(n) or device(n))
    InferenceSession(PAIR, SessionOptions(intra_op_num_threads=-1, inter_op_num_threads=-1))
    lockstep.set_global_thread_pool_sizes(3, 1)
    try:
        InferenceSession(PAIR, SessionOptions(use_per_session_threads=False))
        InferenceSession(PAIR)
    finally:
        lockstep.set_global_thread_pool_sizes(0, 0)
    assert asked == [0, 3, 0]


@pytest.mark.parametrize("is_ended", [False, True])
def test_a_dropped_session_leaves_one_profile(tmp_path, is_ended):
    options = SessionOptions(enable_profiling=True, profile_file_prefix=str(tmp_path / "trace"))
    session = InferenceSession(PAIR, options)
    session.run(None, {"x": np.ones((1, 3), np.float32), "n": np.array([1])})
    if is_ended:
        session.end_profiling()
    del session
    gc.collect()
    (profile,) = tmp_path.glob("trace*")
    assert "model_run" in [event["name"] for event in json.loads(profile.read_text())]


def test_tensors_are_copied_pairwise():
    source, destination = np.arange(3.0), np.zeros(3)
    values = [[lockstep.OrtValue.ortvalue_from_numpy(x)] for x in (source, destination)]
    lockstep.copy_tensors(*values)
    assert destination.tolist() == [0, 1, 2]


def test_the_guide_lists_every_entry():
    text = "".join(path.read_text("utf-8") for path in (ROOT / "docs").glob("*.md"))
    assert [x for x in (*entries.WITHOUT_EFFECT, *entries.REFUSED) if f"`{x}`" not in text] == []


def test_every_name_in_the_docs_can_be_imported():
    pages = [ROOT / "README.md", *(ROOT / "docs").glob("*.md")]
    text = "\n".join(page.read_text("utf-8") for page in pages)
    names = set(re.findall(r"(?<![\w./-])lockstep(?:\.[A-Za-z_]\w*)+", text))
    for module, imported in re.findall(r"^from (lockstep\S*) import (.+)$", text, re.MULTILINE):
        names |= {f"{module}.{name}" for name in imported.split(", ")}
    errors = (
        (ROOT / "docs" / "python.md").read_text("utf-8").split("## Errors")[1].split("\n## ")[0]
    )
    for cell in re.findall(r"^\| (`.*?) \|", errors, re.MULTILINE):
        names |= {f"lockstep.{name}" for name in re.findall(r"`(\w+)`", cell)}
    assert {"lockstep.CompilerError", "lockstep.tools.diagnose.bisect"} <= names
    for name in sorted(names):
        assert pkgutil.resolve_name(name) is not None
    assert lockstep.get_version_string() == lockstep.__version__
