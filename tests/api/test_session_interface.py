"""The options, metadata and methods that programs written for onnxruntime rely on."""

import json
import logging
import pickle
import queue

import numpy as np
import onnx
import onnxruntime
import pytest
from support.engines import assert_same, skip_unless_present
from support.models import parse, random
from support.processes import PRINT_COMPILER_IMPORTS, run_script
from support.sessions import LAYERS, PAIR, PROVIDERS, calls_to, layers_of, session_on

import lockstep
from lockstep import InferenceSession, InvalidArgument, OrtValue, SessionOptions
from lockstep.compiler.reference import ReferenceVariant

CPU, CUDA = PROVIDERS.values()
X, N = random(4, 3), np.arange(4)
FEED, EXPECTED = {"x": X, "n": N}, [np.maximum(X, 0), -N]


class Tagged(InferenceSession):
    def __init__(self, source, tag, **keywords):
        super().__init__(source, **keywords)
        self.tag = tag


def attributes_of(value):
    found = {name: getattr(value, name) for name in dir(value) if not name.startswith("_")}
    return {name: getattr(x, "name", x) for name, x in found.items() if not callable(x)}


@pytest.mark.parametrize("name", ["SessionOptions", "RunOptions"])
def test_options_have_onnxruntimes_attributes_and_defaults(name):
    ours, theirs = getattr(lockstep, name)(), getattr(onnxruntime, name)()
    assert attributes_of(theirs).items() <= attributes_of(ours).items()
    with pytest.raises(AttributeError):
        ours.log_severity = 3


@pytest.mark.parametrize("name", ["ExecutionMode", "ExecutionOrder", "GraphOptimizationLevel"])
def test_enums_have_onnxruntimes_members(name):
    theirs = getattr(onnxruntime, name).__members__
    assert getattr(lockstep, name).__members__ == {key: int(x) for key, x in theirs.items()}


def test_a_session_keeps_a_copy_of_its_options():
    options = SessionOptions(logid="first")
    options.add_session_config_entry("session.intra_op.allow_spinning", "0")
    session, options.logid = InferenceSession(PAIR, options), "second"
    kept = session.get_session_options()
    assert kept.logid == "first"
    assert kept.get_session_config_entry("session.intra_op.allow_spinning") == "0"
    with pytest.raises(lockstep.RuntimeException, match="no entry 'absent'"):
        kept.get_session_config_entry("absent")
    with pytest.raises(lockstep.NotImplemented, match="custom operators"):
        kept.register_custom_ops_library("ops.so")


def test_rules_are_disabled_by_name():
    options = SessionOptions()
    options.add_session_config_entry("optimization.disable_specified_optimizers", "a;fuse_epilogue")
    by_keyword = InferenceSession(LAYERS, disabled_optimizers={"fuse_epilogue"})
    sessions = InferenceSession(LAYERS), InferenceSession(LAYERS, options), by_keyword
    assert [len(session.placement()) for session in sessions] == [3, 5, 5]


@pytest.mark.parametrize("version", [None, 7])
def test_metadata_is_onnxruntimes_also_on_a_warm_start(tmp_path, version):
    model, path = onnx.load_from_string(LAYERS), tmp_path / "model.onnx"
    model.producer_name, model.domain, model.doc_string = "maker", "org.example", "about"
    model.graph.doc_string = "the graph"
    if version is not None:
        model.model_version = version
    onnx.helper.set_model_props(model, {"character": "a\nß\n字" * 100, "empty": ""})
    onnx.save(model, path)
    expected = attributes_of(onnxruntime.InferenceSession(path, providers=[CPU]).get_modelmeta())
    session = InferenceSession(path)
    session.get_modelmeta().custom_metadata_map.clear()
    assert attributes_of(session.get_modelmeta()) == expected
    assert (session._model_path, InferenceSession(LAYERS)._model_path) == (str(path), None)
    script = "import json, sys, lockstep\nsession = lockstep.InferenceSession(sys.argv[1])\n"
    script += f"print(json.dumps(vars(session.get_modelmeta())))\n{PRINT_COMPILER_IMPORTS}"
    assert list(map(json.loads, run_script(script, path).stdout.splitlines())) == [expected, []]


def test_free_dimensions_are_fixed_by_name_or_denotation():
    model = parse("(float[batch, width, ?] x) => (float y) { y = Neg(x) }")
    model.graph.input[0].type.tensor_type.shape.dim[2].denotation = "DATA_CHANNEL"
    options = SessionOptions()
    options.add_free_dimension_override_by_name("batch", 2)
    options.add_free_dimension_override_by_denotation("Data_Channel", 3)
    session, x = session_on("cpu", model, options), random(2, 5, 3)
    assert session.get_inputs()[0].shape == [2, "width", 3]
    assert_same(session.run(None, {"x": x}), [-x])
    with pytest.raises(InvalidArgument, match=r"\[2, 'width', 3\], but has \[1, 5, 3\]"):
        session.run(None, {"x": x[:1]})
    assert session_on("cpu", model).get_inputs()[0].shape == ["batch", "width", None]


def test_symbolic_dimensions_of_outputs_keep_their_text():
    model = parse("(float[past] x, float[1] new) => (float y) { y = Concat<axis = 0>(x, new) }")
    model.graph.output[0].type.tensor_type.shape.dim.add().dim_param = "past + 1"
    assert session_on("cpu", model).get_outputs()[0].shape == ["past + 1"]


@pytest.mark.parametrize("place", PROVIDERS)
def test_provider_options_are_accepted_back(place):
    skip_unless_present(place)
    provider = PROVIDERS[place]
    session = session_on(
        place, PAIR, **dict.fromkeys(lockstep.IGNORED_PROVIDER_OPTIONS[provider], 0)
    )
    reported = session.get_provider_options()
    assert reported[provider]["arena_extend_strategy"] == "0"
    for given in ([reported[provider]], reported):
        assert InferenceSession(PAIR, None, [provider], given).get_provider_options() == reported
    session.set_providers([CPU], provider_options=[{"threads": 1}])
    assert session.get_provider_options() == {CPU: {"threads": "1"}}
    with pytest.raises(InvalidArgument, match="Did you mean 'gpu_mem_limit'"):
        session.set_providers([(CUDA, {"gpu_memory_limit": 1})])
    assert_same(session.run(None, FEED), EXPECTED)
    session.set_providers([provider])
    assert session.get_providers() == [provider]
    assert_same(session.run(None, FEED), EXPECTED)


def test_providers_of_onnxruntime_alone_are_passed_over_with_one_warning(caplog):
    others = [("CoreMLExecutionProvider", {"ModelFormat": "x"}), "OpenVINOExecutionProvider"]
    assert InferenceSession(PAIR, providers=[CPU, *others]).get_providers() == [CPU]
    assert InferenceSession(PAIR, providers=[*others, CPU]).get_providers() == [CPU]
    (warning,) = caplog.messages
    assert "CoreML" in warning and "OpenVINO" in warning and "runs on the CPU" in warning
    with pytest.raises(lockstep.EPFail, match="only in onnxruntime"):
        InferenceSession(PAIR, providers=others)


def test_the_default_severity_is_the_level_of_the_logger(caplog):
    caplog.set_level(logging.NOTSET, "lockstep")
    for level, count in [(3, 0), (2, 1)]:
        lockstep.set_default_logger_severity(level)
        InferenceSession(PAIR, provider=[CUDA])
        assert (
            len([text for text in caplog.messages if "no argument ['provider']" in text]) == count
        )


def test_the_device_is_a_gpu_only_if_one_works():
    assert lockstep.get_device() == ("GPU" if CUDA in lockstep.get_available_providers() else "CPU")


def test_a_subclass_pickles_with_its_attributes_and_options(tmp_path):
    (tmp_path / "pair.onnx").write_bytes(PAIR)
    for source in (PAIR, tmp_path / "pair.onnx"):
        session = Tagged(source, "mine", sess_options=SessionOptions(1), enable_fallback=0)
        session.disable_fallback()
        revived = pickle.loads(pickle.dumps(session))
        assert (type(revived), revived.tag) == (Tagged, "mine")
        assert revived.get_session_options() == SessionOptions(1)
        assert_same(revived.run(None, FEED), EXPECTED)


def test_run_async_reports_results_and_errors_to_its_callback():
    session, calls = InferenceSession(PAIR), queue.Queue()
    session.run_async(["m"], FEED, lambda *arguments: calls.put(arguments), "ticket")
    outputs, *rest = calls.get(timeout=60)
    assert_same(outputs, EXPECTED[1:])
    assert rest == ["ticket", ""]
    session.run_async(None, {"x": X}, lambda *arguments: calls.put(arguments), None)
    outputs, _, error = calls.get(timeout=60)
    assert outputs == [] and "lacks ['n']" in error


@pytest.mark.parametrize("place", PROVIDERS)
def test_verify_covers_ortvalues_and_bindings(place, monkeypatch):
    skip_unless_present(place)
    checks, x = calls_to(monkeypatch, ReferenceVariant, "run"), random(5, 64)
    value = OrtValue.ortvalue_from_numpy(x, place)
    plain, bound = (session_on(place, LAYERS, SessionOptions(verify=True)) for _ in range(2))
    binding = bound.io_binding()
    binding.bind_ortvalue_input("x", value)
    binding.bind_output("y", place)
    for _ in range(2):
        bound.run_with_iobinding(binding)
        assert_same(
            plain.run(None, {"x": value}) + binding.copy_outputs_to_cpu(), [layers_of(x)] * 2
        )
    assert len(checks) == 2


@pytest.mark.parametrize("place", PROVIDERS)
def test_a_profile_names_the_nodes_of_each_kernel(place, tmp_path):
    skip_unless_present(place)
    options = SessionOptions(enable_profiling=True, profile_file_prefix=str(tmp_path / "trace"))
    session, x = session_on(place, LAYERS, options), random(40, 64)
    for _ in range(3):
        assert_same(session.run(None, {"x": x}), [layers_of(x)])
    name = session.end_profiling()
    assert name.startswith(str(tmp_path / "trace")) and session.end_profiling() == ""
    with open(name) as file:
        events = json.load(file)
    kernels = [event for event in events if event["cat"] == "Node"]
    assert [x["args"]["nodes"] for x in kernels] == [list(x.nodes) for x in session.placement()] * 3
    assert {x["args"]["provider"] for x in kernels} == {PROVIDERS[place]}
    assert "'first'" in kernels[0]["name"] and "'third'" in kernels[-1]["name"]
    assert all(x["ph"] == "X" and x["dur"] > 0 for x in events)
    assert [x["ts"] for x in kernels] == sorted(x["ts"] for x in kernels)
    assert [event["name"] for event in events].count("model_run") == 3
    assert session_on(place, LAYERS, options).end_profiling() != name


@pytest.mark.parametrize("place", PROVIDERS)
def test_a_profile_covers_loops_and_host_steps(place, tmp_path):
    skip_unless_present(place)
    model = parse("""(float[4, 3] x, int64 trips) => (float y, seq(float) parts) {
        y = Loop(trips, , x) <body = step (int64 i, bool go, float[4, 3] v) => (bool on, float w) {
            on = Identity(go)  [twice] w = Add(v, v)
        }>
        [pack] parts = SequenceConstruct(y)
    }""")
    options = SessionOptions(enable_profiling=True, profile_file_prefix=str(tmp_path / "trace"))
    session = session_on(place, model, options)
    assert_same(session.run(None, {"x": X, "trips": np.array(3)}), [X * 8, [X * 8]])
    with open(session.end_profiling()) as file:
        events = json.load(file)
    for node, providers in [("'twice'", [PROVIDERS[place]] * 3), ("'pack'", [CPU])]:
        assert [x["args"]["provider"] for x in events if node in x["name"]] == providers
