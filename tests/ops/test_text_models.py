"""A model that only looks up strings makes no trip to the GPU, and says so."""

import numpy as np
import pytest
from support.compiling import compile_for, gpu_target
from support.engines import skip_unless_present
from support.models import parse, random

import lockstep
from lockstep.cli import main
from lockstep.program.placement import placement_of

ML, CUDA = {"ai.onnx.ml": 3}, ["CUDAExecutionProvider"]
ENCODE = 'n = ai.onnx.ml.LabelEncoder<keys_strings = ["a", "b"], values_int64s = [2, 1]>(x)'
WORDS = np.array(["b", "c", "a"], object)


def encoder():
    return parse(f"(string[N] x) => (int64[N] n) {{ {ENCODE} }}", domains=ML)


def devices(model, **options):
    program = compile_for(model, gpu_target(75), **options).program
    return {step.device for step in placement_of(program, "cuda")}


def test_only_lookups_stay_on_the_host():
    assert devices(encoder()) == devices(encoder(), precision="fp16") == {"cpu"}
    assert devices(encoder(), disabled=("text_on_the_host",)) == {"cuda"}


@pytest.mark.parametrize("rows", [1, 3, "N"])
def test_counts_of_words_stay_on_the_host(rows):
    pool = 'pool_strings = ["a", "b", "a", "b"], ngram_counts = [0, 2], ngram_indexes = [0, 1, 2]'
    lengths = "min_gram_length = 1, max_gram_length = 2, max_skip_count = 1"
    node = f'y = TfIdfVectorizer<mode = "TF", {pool}, {lengths}>(x)'
    assert devices(parse(f"(string[{rows}, 5] x) => (float y) {{ {node} }}")) == {"cpu"}


@pytest.mark.parametrize(
    ("more_inputs", "nodes"),
    [
        ("", "y = Gather(table, n)"),
        ("", "f = Cast<to = 1>(n) y = ReduceSum(f)"),
        (", float[N] z", "f = Cast<to = 1>(n) y = Add(f, z)"),
    ],
)
def test_weights_sums_and_numbers_take_the_gpu(more_inputs, nodes):
    graph = f"(string[N] x{more_inputs}) => (float y) {{ {ENCODE} {nodes} }}"
    assert devices(parse(graph, domains=ML, table=random(3, 8))) == {"cuda"}


def test_cuda_session_of_text_binds_its_output_on_the_gpu():
    skip_unless_present("cuda")
    session = lockstep.InferenceSession(encoder().SerializeToString(), providers=CUDA)
    assert [step.device for step in session.placement()] == ["cpu"]
    binding = session.io_binding()
    binding.bind_cpu_input("x", WORDS)
    binding.bind_output("n", "cuda")
    for _ in range(3):
        session.run_with_iobinding(binding)
        (bound,) = binding.get_outputs()
        assert bound.device_name() == "cuda"
        assert bound.numpy().tolist() == session.run(None, {"x": WORDS})[0].tolist() == [1, -1, 2]


def test_cuda_engine_of_text(tmp_path):
    skip_unless_present("cuda")
    (model := tmp_path / "model.onnx").write_bytes(encoder().SerializeToString())
    engine = tmp_path / "model.engine"
    assert main(["build", str(model), "--target", "sm_61", "--output", str(engine)]) == 0
    session = lockstep.InferenceSession(engine, providers=CUDA)
    assert session.run(None, {"x": WORDS})[0].tolist() == [1, -1, 2]
