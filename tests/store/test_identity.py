"""Equal installations share the cache, and stored code is judged by the runtime's interface."""

import dataclasses
import enum
import inspect
import shutil
from pathlib import Path

import llvmlite
import onnx
from support.building import PRODUCT
from support.processes import PRINT_COMPILER_IMPORTS, run_script

import lockstep
from lockstep.dtypes import DType
from lockstep.host import calling
from lockstep.program import abi
from lockstep.store import programs, versions
from lockstep.store.folder import short_digest

# One for each value that `RUNTIME_INTERFACE` has had. Append to it, and never change an entry.
INTERFACES = ["f67481cd1260", "00e56e0b3317", "8efe480d6420", "447480e9dd96", "09e7e816aeda"]


def runtime_interface():
    """What stored code relies on, apart from comments and implementations."""
    yield [dtype.value for dtype in DType]
    for name, value in sorted(vars(abi).items()):
        if isinstance(value, enum.EnumMeta):
            yield name, sorted((x, int(at)) for x, at in value.__members__.items())
        elif name.isupper():
            yield name, value
    for name, record in sorted(programs._RECORDS.items()):
        yield name, [(field.name, field.type) for field in dataclasses.fields(record)]
    for name, function in sorted(calling._FUNCTIONS.items()):
        if function.__module__.startswith("lockstep."):
            parameters = inspect.signature(function).parameters.values()
            yield name, [x.name if x.kind is x.KEYWORD_ONLY else x.kind.name for x in parameters]


def test_the_number_of_the_interface_changes_with_it():
    found = short_digest(*runtime_interface())[:12]
    assert (len(INTERFACES), INTERFACES[-1]) == (versions.RUNTIME_INTERFACE, found), (
        f"The runtime's interface has changed. Raise RUNTIME_INTERFACE, and append {found!r}."
    )


def test_another_installation_of_the_same_files_starts_warm(tmp_path):
    onnx.save(PRODUCT, model := tmp_path / "model.onnx")
    lockstep.InferenceSession(model)
    site = tmp_path / "site"
    shutil.copytree(Path(lockstep.__file__).parent, site / "lockstep", copy_function=shutil.copy)
    # Only the place and the times of this package differ, and a warm start never imports it.
    (site / "onnx").mkdir()
    (site / "onnx" / "__init__.py").touch()
    for record in Path(onnx.__file__).parents[1].glob("onnx[-_]*-info"):
        (site / record.name).mkdir()
    script = (
        "import sys, lockstep; lockstep.InferenceSession(sys.argv[1]); print(lockstep.__file__)"
    )
    printed = run_script(script + PRINT_COMPILER_IMPORTS, model, PYTHONPATH=str(site)).stdout
    assert printed.split() == [str(site / "lockstep" / "__init__.py"), "[]"]


def test_the_compiler_is_named_by_its_files_and_its_packages(tmp_path, monkeypatch):
    digest = versions.compiler_digest.__wrapped__
    assert f"llvmlite-{llvmlite.__version__}" in " ".join(versions._installed("llvmlite"))
    monkeypatch.setattr(versions, "_PACKAGE", tmp_path)
    seen = [digest()]
    for name, content in [("a.py", ""), ("table.json", "1"), ("table.json", "2")]:
        (tmp_path / name).write_text(content)
        seen.append(digest())
    monkeypatch.setattr(versions, "_installed", lambda package: [f"{package}-0.dist-info"])
    seen.append(digest())
    assert len(set(seen)) == len(seen)
    (tmp_path / "__pycache__").mkdir()
    (tmp_path / "__pycache__" / "a.pyc").touch()
    assert digest() == seen[-1]
