"""Says what a file is that was taken for a model, or for a model's external data."""

from __future__ import annotations

import re

HEAD_BYTES = 512

# What a failed download leaves in the place of any file.
PLACEHOLDERS = {
    rb"\s*version https://git-lfs": "a Git LFS pointer. Run `git lfs pull` to fetch the real file",
    rb"/annex/objects/": "a git-annex pointer. Run `git annex get` to fetch the real file",
    rb"(?i)(\xef\xbb\xbf)?\s*<(!doctype|html|head)": (
        "a web page. Download the raw file instead of the page that shows it"
    ),
}

_FORMATS = PLACEHOLDERS | {
    rb"PK\x03\x04.*data\.pkl": "a PyTorch checkpoint. Export it with `torch.onnx.export`",
    rb"PK\x03\x04": "a zip archive. Unpack it, and pass the .onnx file",
    rb"\x80[\x02-\x05]": "a Python pickle, such as a PyTorch checkpoint. Export it to ONNX",
    rb"\x1f\x8b|BZh|\xfd7zXZ|\x28\xb5\x2f\xfd|7z\xbc\xaf": "a compressed file. Unpack it",
    rb".{257}ustar": "a tar archive. Unpack it, and pass the .onnx file",
    rb".{4}ORTM": "in onnxruntime's own .ort format. Pass the .onnx file that it was made from",
    rb".{4}TFL3": "a TensorFlow Lite model. Convert it to ONNX",
    rb"[fp]trt": "a plan of NVIDIA's TensorRT, which holds no portable model. Pass the .onnx file",
    rb"GGUF": "a GGUF model. Use an ONNX export of it",
    rb"\x89HDF": "an HDF5 file, such as a Keras model. Convert it to ONNX",
    rb"\x93NUMPY": "a NumPy array. Pass the .onnx file",
    rb'.{4}\0{4}\{"': "a safetensors file, which has weights but no graph. Use an ONNX export",
    rb"\s*(<\s*)?ir_version\s*:": "a model as text. Convert it with `onnx.load` and `onnx.save`",
    rb"\s*<": "an XML file, such as a server's error message. Download the model again",
    rb'\s*\{\s*"': "a JSON file, such as a configuration or a server's error message",
}


def known_format(head: bytes, formats: dict[bytes, str] = _FORMATS) -> str | None:
    return next((text for start, text in formats.items() if re.match(start, head, re.S)), None)


def describe_file(content: bytes) -> str:
    """What follows "is" in the message about a file that does not parse as a model."""
    head = content[:HEAD_BYTES]
    if not head:
        return "empty. Download or export it again"
    if known := known_format(head):
        return known
    if head.startswith(b"\x08"):  # The tag of a model's first field.
        return f"an ONNX model that is damaged or cut off at {len(content)} bytes. Fetch it again"
    if not any(head):
        return "filled with zeros, as an unfinished download can be. Fetch it again"
    if re.fullmatch(rb"[\s -~]+", head):
        return f"a text file that starts with {head[:60].decode()!r}. Pass an .onnx file"
    return "not an ONNX model. If it holds a model's external data, pass the .onnx file beside it"
