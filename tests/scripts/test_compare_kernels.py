"""The script that shows whether a change alters kernels or weights."""

import subprocess
import sys
from pathlib import Path

import onnx
from support.models import parse, random

CHECKOUT = Path(__file__).parents[2]


def script(*arguments):
    command = [sys.executable, CHECKOUT / "scripts" / "compare_kernels.py", *arguments]
    return subprocess.run(command, capture_output=True, text=True, check=False)


def test_it_names_the_kernel_and_the_weights_that_differ(tmp_path):
    model, record = tmp_path / "model.onnx", tmp_path / "record.json"
    chosen = model, "--targets", "neon", "sm_80", "--precisions", "fp32"

    def save(function, seed):
        graph = f"(float[N, 32] x) => (float y, float z) {{ y = MatMul(x, w) z = {function}(x) }}"
        onnx.save(parse(graph, w=random(32, 32, seed=seed)), model)

    save("Abs", seed=0)
    assert script("record", record, *chosen).returncode == 0
    assert script("compare", record, record).stdout == "All 2 cases are the same.\n"
    save("Neg", seed=1)
    result = script("compare", record, CHECKOUT, *chosen)
    assert result.returncode == 1 and "model sm_80 fp32" in result.stdout
    assert "weights: " in result.stdout and "map of Neg" in result.stdout
    assert "matmul" not in result.stdout
