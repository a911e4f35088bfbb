import inspect
import runpy
from pathlib import Path

import onnx

from lockstep.compiler.lowering.registry import all_lowerings, find_lowering

FIRST_OPSET = 7


def test_the_page_is_current():
    script = runpy.run_path(str(Path(__file__).parents[2] / "scripts" / "list_operators.py"))
    text, advice = script["PAGE"].read_text(), "run scripts/list_operators.py"
    assert text.startswith(script["own_operators"]()), advice
    if f"onnx {onnx.__version__}\n" in text:
        assert text == script["page"](), advice


def test_every_opset_of_an_operator_is_covered_with_all_its_attributes():
    for entry in onnx.defs.get_all_schemas_with_history():
        opset = max(entry.since_version, 1 if entry.domain else FIRST_OPSET)
        schema = onnx.defs.get_schema(entry.name, opset, entry.domain)
        if lowering := find_lowering(schema.domain, schema.name, opset):
            inspect.signature(lowering).bind_partial(**schema.attributes)
        elif (schema.domain, schema.name) in all_lowerings():
            assert schema.has_function or schema.has_context_dependent_function, schema.name
