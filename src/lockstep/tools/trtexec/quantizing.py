"""`--int8`, `--fp8` and `--int4`, with the scales that `--calib` gives."""

from __future__ import annotations

from pathlib import Path

from lockstep.compiler.frontend.load import load_model
from lockstep.errors import InvalidArgument
from lockstep.quantization.layers import is_quantized
from lockstep.quantization.tables import quantize_by_table
from lockstep.tools.quantize import quantize_model
from lockstep.tools.trtexec.preparing import log
from lockstep.tools.trtexec.settings import Settings


def quantized_model(settings: Settings, model: Path, folder: Path) -> Path:
    """The model to build: `model` if it has scales of its own, or else a new file in `folder`."""
    loaded, scales, to = load_model(model), settings.path("calib"), settings.quantized_types[0]
    if is_quantized(loaded):
        log.info("The model has scales of its own, and runs in the types that it names.")
        if scales is not None:
            log.warning("--calib has no effect on such a model.")
        return model
    if others := settings.quantized_types[1:]:
        raise InvalidArgument(f"A float model gets one type. Keep --{to} or --{others[0]}.")
    if scales is None or (to == "int4" and not scales.is_dir()):
        table = "" if to == "int4" else "a calibration table as --calib=FILE, "
        raise InvalidArgument(
            f"--{to} needs scales, and the model has no QuantizeLinear nodes. Give {table}a folder "
            "of feeds as --calib=FOLDER, or the model that "
            f"`lockstep quantize MODEL --inputs FEEDS --to {to} --output FILE` writes."
        )
    output = folder / "quantized.onnx"
    if scales.is_dir():
        result = quantize_model(model, output, scales, to=to, seconds=0)
        count = result.quantized_layers
        for layer in result.kept_wide:
            log.warning("%s is not quantized, since %s.", layer.node, layer.reason)
        for name, error in result.errors.items():
            log.info("In %s, output %s has an error of %.1e on held-out feeds.", to, name, error)
    else:
        by_table = quantize_by_table(loaded, scales, to)
        by_table.graph.save(output, folder / "weights" if by_table.graph.is_large else None)
        count = by_table.layers - len(by_table.unlisted)
        if by_table.unlisted:
            log.warning("%s", by_table.warning)
    log.info("Quantized %d layer(s) to %s.", count, to)
    return output
