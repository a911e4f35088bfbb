"""`SessionOptions.optimized_model_filepath`: writes the model as the session has loaded it."""

from __future__ import annotations

from collections.abc import Mapping
from pathlib import Path

import onnx

from lockstep.api.entries import SAVED_DATA_FILE, SAVED_DATA_THRESHOLD
from lockstep.compiler.frontend.load import MOST_BYTES, load_model
from lockstep.compiler.frontend.protos import stored_tensors, whole_proto
from lockstep.errors import InvalidArgument
from lockstep.program.target import Options
from lockstep.store.folder import replacing
from lockstep.store.source import Source

# onnxruntime's default.
_LEAST_EXTERNAL_BYTES = "1024"
# Tensors start at a page, so that other engines can map them.
_ALIGNMENT = 4096


def save_model(source: Source, path: Path, options: Options, entries: Mapping[str, str]) -> None:
    """Saves the model with its nodes as they are: our optimizations have no form in ONNX."""
    model = load_model(source).with_fixed_dimensions(options)
    proto = whole_proto(model)
    shapes = {port.name: port.type.shape or () for port in model.body.inputs}
    for info in proto.graph.input:
        declared = info.type.tensor_type.shape.dim
        for dimension, extent in zip(declared, shapes.get(info.name, ()), strict=False):
            if isinstance(extent, int):
                dimension.dim_value = extent
    nbytes = source.size + sum(x.size for x in model.reader.data.values())
    data_name = entries.get(SAVED_DATA_FILE) or (f"{path.name}.data" if nbytes > MOST_BYTES else "")
    if data_name and (path.parent / data_name).resolve() == path.resolve():
        raise InvalidArgument(f"{SAVED_DATA_FILE} names the saved model itself. Choose another.")
    originals = [source.path, *(Path(source.place_of(x)) for x in model.reader.data)]
    for target in [path, *([path.parent / data_name] if data_name else [])]:
        if target.exists() and any(x and x.exists() and x.samefile(target) for x in originals):
            raise InvalidArgument(
                f"Saving the model would overwrite its own file {str(target)!r}. Choose another "
                f"optimized_model_filepath, or another {SAVED_DATA_FILE}."
            )
    try:
        with replacing(path, is_private=False) as file:
            if data_name:
                _move_weights(proto, path.parent, data_name, _threshold(entries))
            file.write(proto.SerializeToString())
    except OSError as error:
        raise InvalidArgument(
            f"The model cannot be saved as {str(path)!r}: {error.strerror}. Create the folder, or "
            "choose another optimized_model_filepath."
        ) from None


def _threshold(entries: Mapping[str, str]) -> int:
    text = entries.get(SAVED_DATA_THRESHOLD, _LEAST_EXTERNAL_BYTES)
    if not text.isdecimal():
        raise InvalidArgument(f"{SAVED_DATA_THRESHOLD} must be a whole number, not {text!r}.")
    return int(text)


def _move_weights(proto: onnx.ModelProto, folder: Path, name: str, threshold: int) -> None:
    with replacing(folder / name, is_private=False) as file:
        for tensor in stored_tensors(proto.graph):
            if (content := tensor.raw_data) and len(content) >= threshold:
                file.write(bytes(-file.tell() % _ALIGNMENT))
                onnx.external_data_helper.set_external_data(tensor, name, file.tell(), len(content))
                tensor.ClearField("raw_data")
                file.write(content)
