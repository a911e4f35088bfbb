"""Finds the file that a model's name stands for, on disk or on the Hugging Face Hub."""

from __future__ import annotations

import mmap
import posixpath
import re
from pathlib import Path
from typing import TYPE_CHECKING

from lockstep.errors import InvalidArgument, NoSuchFile

if TYPE_CHECKING:
    from huggingface_hub import HfUri

# How protobuf encodes the entry {"location": name} of a tensor, up to the length of the name.
_LOCATION = re.compile(rb"\x0a\x08location\x12([\x80-\xff]?[\x01-\x7f])")


def locate_model(name: str) -> Path:
    """The file of a path, or of an `hf://` address, which is downloaded."""
    if not name.startswith("hf://"):
        path = Path(name).absolute()
        if not path.is_file():
            fault = "is not a file" if path.exists() else "does not exist"
            raise NoSuchFile(f"{name!r} {fault}. Give the path of an .onnx file.")
        return path
    address = _parse(name)
    path = _download(address, file := address.path_in_repo)
    for location in _external_locations(path):
        sibling = posixpath.normpath(posixpath.join(posixpath.dirname(file), location))
        # The loader refuses a location that is outside the repository or absent, if a tensor
        # has it. A note of the model's, or a file inside an engine, looks the same here.
        if not sibling.startswith(("/", "../")):
            _download_if_present(address, sibling)
    return path


def _parse(name: str) -> HfUri:
    try:
        from huggingface_hub import parse_hf_uri
    except ImportError:
        raise InvalidArgument(
            "Models on the Hub need huggingface_hub 1.15 or newer. Install lockstep with the extra "
            "[hub]."
        ) from None
    advice = "Write it as hf://owner/repo/file.onnx."
    try:
        address = parse_hf_uri(name)
    except ValueError as error:
        raise InvalidArgument(f"{str(error).rstrip('.')}. {advice}") from None
    if not address.path_in_repo or address.type == "bucket":
        raise InvalidArgument(f"{name!r} names no file in a repository. {advice}")
    return address


def _download(address: HfUri, file: str) -> Path:
    from huggingface_hub import hf_hub_download

    try:
        return Path(
            hf_hub_download(address.id, file, repo_type=address.type, revision=address.revision)
        )
    except Exception as error:  # Its errors, and its HTTP client's, have no common base.
        reason = str(error).strip().partition("\n")[0].rstrip(".")
        raise NoSuchFile(
            f"Cannot download {file!r} from {address.id!r}: {reason}. "
            "Check the names, the network, and your access to the repository."
        ) from error


def _download_if_present(address: HfUri, file: str) -> None:
    from huggingface_hub.errors import RemoteEntryNotFoundError

    try:
        _download(address, file)
    except NoSuchFile as error:
        if not isinstance(error.__cause__, RemoteEntryNotFoundError):
            raise


def _external_locations(model: Path) -> list[str]:
    """A model's data files, found in its raw bytes, since a warm start must not import onnx."""
    if model.stat().st_size == 0:
        return []
    locations = set()
    with model.open("rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as content:
        for length, start in [(found[1], found.end()) for found in _LOCATION.finditer(content)]:
            size = sum((byte & 0x7F) << 7 * position for position, byte in enumerate(length))
            locations.add(content[start : start + size].decode(errors="replace"))
    return sorted(locations)
