"""SmolLM2 in int4, as onnxruntime-genai's own builder makes it."""

import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import onnx

from benchmarks.zoo.cache import DEFAULT_CACHE

CHAT = Path(__file__).with_name("chat.py")


def smollm2() -> Path:
    folder = DEFAULT_CACHE / "smollm2-int4"
    if not folder.exists():
        DEFAULT_CACHE.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=DEFAULT_CACHE) as scratch:
            builder = [sys.executable, "-m", "onnxruntime_genai.models.builder"]
            choice = ["-m", "HuggingFaceTB/SmolLM2-135M-Instruct", "-p", "int4", "-e", "cpu"]
            places = ["-o", f"{scratch}/built", "-c", f"{scratch}/downloads"]
            subprocess.run(
                [*builder, *choice, *places, "--extra_options", "hf_token=false"], check=True
            )
            Path(scratch, "built").rename(folder)
    return folder


def exact_copy(model: Path, folder: Path) -> Path:
    """The builder lets an engine round activations to 8 bits, and each does that in its own way."""
    shutil.copytree(model, folder)
    proto = onnx.load(folder / "model.onnx", load_external_data=False)
    for node in proto.graph.node:
        for attribute in node.attribute:
            if attribute.name == "accuracy_level":
                attribute.i = 0
    onnx.save(proto, folder / "model.onnx")
    return folder
