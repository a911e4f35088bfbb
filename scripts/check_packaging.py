"""Installs lockstep as users do, from a wheel and from a git URL, and runs it from each.

Each gets a clean environment outside the checkout, and must hold every file of the package, run the
demo, and run a real model. The examples then run on the wheel. The git URL gives the last commit,
and the wheel the working tree. Needs the package index and the Hugging Face Hub.
"""

import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
MODEL = "hf://Xenova/all-MiniLM-L6-v2/onnx/model.onnx"
# What each example must print.
EXAMPLES = {
    "embeddings.py": "bread?\n  0.",
    "from_onnxruntime.py": "The same through a binding: True",
    "find_a_fault.py": "onnxruntime:",
    "own_operators.py": "host",
}


def run(folder: Path, *words: object) -> str:
    """Nothing of the checkout or of an earlier compile is within the command's reach."""
    print("$", *words, flush=True)
    variables = {name: x for name, x in os.environ.items() if name != "PYTHONPATH"}
    variables["LOCKSTEP_CACHE_DIR"] = str(folder / "cache")
    process = subprocess.run(
        list(map(str, words)), cwd=folder, env=variables, stdout=subprocess.PIPE, text=True
    )
    require(process.returncode == 0, f"{process.stdout}It ended with {process.returncode}.")
    return process.stdout


def require(condition: object, fault: str) -> None:
    if not condition:
        sys.exit(fault)


def new_environment(folder: Path) -> Path:
    """Returns the folder of its commands."""
    folder.mkdir()
    run(folder, sys.executable, "-m", "venv", "env")
    return folder / "env" / "bin"


def check_installation(folder: Path, commands: Path, source: str, files: list[str]) -> None:
    run(folder, commands / "pip", "install", "--quiet", source)
    where = run(folder, commands / "python", "-c", "import lockstep; print(lockstep.__file__)")
    packages = Path(where.strip()).resolve().parents[1]
    require(packages.is_relative_to(folder), f"lockstep came from {packages}.")
    missing = [name for name in {*files, "lockstep/py.typed"} if not (packages / name).is_file()]
    require(not missing, f"These files were not installed: {missing}")
    # With no extra installed yet.
    print(run(folder, commands / "lockstep", "demo"))
    run(folder, commands / "pip", "install", "--quiet", "huggingface_hub")
    words = ["compare", MODEL, "--shapes", "input_ids:2x16", "--json"]
    verdict = json.loads(run(folder, commands / "lockstep", *words))["verdict"]
    require(verdict == "agree", f"Beside the reference, the model's verdict is {verdict}.")
    print(run(folder, commands / "lockstep", "run", MODEL))


def check_examples(folder: Path, commands: Path) -> None:
    run(folder, commands / "pip", "install", "--quiet", "onnxruntime", "tokenizers>=1")
    for name, expected in EXAMPLES.items():
        print(output := run(folder, commands / "python", ROOT / "examples" / name, "reduced"))
        require(expected in output, f"{name} did not print {expected!r}.")


def main() -> None:
    sources = ROOT / "src"
    listed = run(sources, "git", "ls-files", "--cached", "--others", "--exclude-standard")
    present = [name for name in listed.splitlines() if (sources / name).exists()]
    committed = run(sources, "git", "ls-tree", "-r", "--name-only", "HEAD").splitlines()
    with tempfile.TemporaryDirectory() as temporary:
        folder = Path(temporary).resolve() / "wheel"
        commands = new_environment(folder)
        run(folder, commands / "pip", "wheel", "--quiet", "--no-deps", ROOT)
        (wheel,) = folder.glob("*.whl")
        check_installation(folder, commands, wheel.as_uri(), present)
        check_examples(folder, commands)
        folder = folder.with_name("git")
        check_installation(folder, new_environment(folder), f"git+{ROOT.as_uri()}", committed)
    print("lockstep works from the wheel and from the git URL.")


if __name__ == "__main__":
    main()
