"""Reads .npz, .npy and JSON files, images, and folders of images or of ONNX test data."""

from __future__ import annotations

import contextlib
import io
import json
import zipfile
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import IO, Any

import numpy as np

from lockstep.dtypes import Array
from lockstep.errors import InvalidArgument, unreadable
from lockstep.program.signature import Signature
from lockstep.tools.inputs.formats import HEAD_BYTES, TEST_DATA_FILE, Format, format_of
from lockstep.tools.inputs.images import ImageSettings, read_image
from lockstep.tools.inputs.saved import Saved

# What `numpy.savez` calls its first positional array. Other formats' lone values borrow the name.
_FIRST = "arr_0"


def read_feed(
    signature: Signature, path: Path, images: ImageSettings | None = None
) -> dict[str, Array]:
    saved = read_saved(path, images)
    with _naming(path):
        return saved.feed_for(signature)


def read_saved(path: Path, images: ImageSettings | None = None) -> Saved:
    with _naming(path):
        if path.is_dir():
            return _read_folder(path, images)
        content = path.read_bytes()
        if images is not None and format_of(content[:HEAD_BYTES]) is not Format.IMAGE:
            raise InvalidArgument("It is no image, so --images would have no effect on it.")
        return parse_file(content, images)


@contextlib.contextmanager
def _naming(path: Path | str) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise unreadable(error.filename or path, error) from None
    except InvalidArgument as error:
        raise InvalidArgument(f"{path}: {error}") from None


def parse_file(content: bytes, images: ImageSettings | None) -> Saved:
    match format_of(content[:HEAD_BYTES]):
        case Format.NPZ:
            arrays = _parse_npz(io.BytesIO(content))
            return Saved(arrays, _FIRST if _FIRST in arrays else None)
        case Format.NPY:
            return _lone(_parse_npy(io.BytesIO(content)))
        case Format.JSON:
            return _parse_json(content)
        case Format.IMAGE:
            return _lone(read_image(io.BytesIO(content), images))
        case Format.PARQUET:
            raise InvalidArgument("It is a Parquet table. Score its rows with `lockstep batch`.")
    raise InvalidArgument(_describe_unknown(content))


def _describe_unknown(head: bytes) -> str:
    start = f"starts with {head[:4]!r}" if head else "is empty"
    return (
        f"It is not an .npz file, an .npy file, JSON or an image: it {start}. For ONNX test data, "
        "give the folder."
    )


def _lone(value: Any) -> Saved:
    return Saved({_FIRST: value}, _FIRST)


@contextlib.contextmanager
def _as_numpy_file(suffix: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:  # A damaged archive or header makes its parsers raise anything.
        raise InvalidArgument(
            f"It is not an {suffix} file of plain arrays ({error}). Write it with "
            "`numpy.savez(file, name=array)`, and strings with `.astype(str)`."
        ) from None


def _parse_npy(file: IO[bytes]) -> Array:
    with _as_numpy_file(".npy"):
        array: Array = np.lib.format.read_array(file)
    if file.read(1):
        raise InvalidArgument(
            "More follows its first array, as after several calls of `numpy.save` on one file. "
            "Save one array to each file, or all with `numpy.savez(file, name=array)`."
        )
    return array


def _parse_npz(file: IO[bytes]) -> dict[str, Array]:
    with _as_numpy_file(".npz"), zipfile.ZipFile(file) as archive:
        return {
            name.removesuffix(".npy"): np.lib.format.read_array(archive.open(name))
            for name in archive.namelist()
        }


def _parse_json(content: bytes) -> Saved:
    try:
        value = json.loads(content, object_pairs_hook=_without_repeats)
    except (ValueError, RecursionError) as error:
        raise InvalidArgument(f"It is not one JSON value that can be read: {error}.") from None
    return Saved(value) if isinstance(value, dict) else _lone(value)


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    entries = {}
    for name, value in pairs:
        if name in entries:
            raise ValueError(f"it has {name!r} twice")
        entries[name] = value
    return entries


def parse_test_data(files: Mapping[str, bytes]) -> Saved:
    """Reads the `input_N.pb` files of one folder, which are given by name."""
    names = [f"input_{position}.pb" for position in range(len(files))]
    if missing := [name for name in names if name not in files]:
        raise InvalidArgument(f"It has {sorted(files)}, but lacks {missing[0]}.")
    arrays = {}
    for file in names:
        with _naming(file):
            name, array = _parse_tensor(files[file])
            if name in arrays:
                raise InvalidArgument(f"An earlier tensor is named {name!r} too.")
        arrays[name or file] = array
    return Saved(arrays, is_ordered=True)


def _parse_tensor(content: bytes) -> tuple[str, Array]:
    import onnx

    try:
        tensor = onnx.TensorProto.FromString(content)
        if tensor.data_location == onnx.TensorProto.EXTERNAL:
            raise ValueError("its data lies in another file")
        return tensor.name, onnx.numpy_helper.to_array(tensor)
    except Exception as error:  # Protobuf's, onnx's and NumPy's errors have no common base.
        raise InvalidArgument(f"It is not an ONNX tensor that can be read: {error}.") from None


def is_test_input(name: str) -> bool:
    return (found := TEST_DATA_FILE.fullmatch(name)) is not None and found["role"] == "input"


def _read_folder(folder: Path, images: ImageSettings | None) -> Saved:
    entries = sorted(x for x in folder.iterdir() if not x.name.startswith("."))
    if tensors := [x for x in entries if is_test_input(x.name)]:
        return parse_test_data({x.name: x.read_bytes() for x in tensors})
    if sets := [x for x in entries if x.name.startswith("test_data_set") and x.is_dir()]:
        if len(sets) > 1:
            raise InvalidArgument(f"It has {len(sets)} sets of inputs. Give one, as in {sets[0]}.")
        return _read_folder(sets[0], images)
    if not entries:
        raise InvalidArgument("The folder is empty.")
    return _lone(_stack_images(entries, images))


def _stack_images(files: list[Path], images: ImageSettings | None) -> Array:
    arrays: list[Array] = []
    for file in files:
        with _naming(file.name):
            content = file.read_bytes() if file.is_file() else b""
            if format_of(content[:HEAD_BYTES]) is not Format.IMAGE:
                raise InvalidArgument(
                    "It is no image. A folder is one feed: images alone, or input_N.pb files. "
                    "`lockstep batch` takes many feeds."
                )
            arrays.append(read_image(io.BytesIO(content), images))
            if arrays[-1].shape != arrays[0].shape:
                raise InvalidArgument(
                    f"It has the shape {list(arrays[-1].shape)}, and {files[0].name} has "
                    f"{list(arrays[0].shape)}. Give resize=HEIGHTxWIDTH, or a crop."
                )
    if len(arrays) > 1 and images is not None and "n" not in images.layout:
        raise InvalidArgument(f"layout={images.layout} has no axis n for {len(arrays)} images.")
    return np.concatenate(arrays)
