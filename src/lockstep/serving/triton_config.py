"""The few settings in a Triton Inference Server's `config.pbtxt` that bear on the answers."""

from __future__ import annotations

import re
from collections.abc import Collection
from pathlib import Path

from google.protobuf import text_format

from lockstep.errors import InvalidArgument
from lockstep.serving.messages import message_classes

_UNSUPPORTED = ("sequence_batching", "ensemble_scheduling", "batch_input", "batch_output")
_MESSAGES = {
    "Config": [
        "string default_model_filename",
        "VersionPolicy version_policy",
        "Tensor[] input",
        "Tensor[] output",
        *(f"Unread[] {name}" for name in _UNSUPPORTED),
    ],
    "VersionPolicy": ["Latest latest", "Unread all", "Specific specific"],
    "Latest": ["uint32 num_versions"],
    "Specific": ["int64[] versions"],
    "Tensor": ["Unread[] reshape"],
    "Unread": [],
}
# Protobuf skips an unknown list only after a colon, which configs leave out. The group takes
# strings and comments, which stay as they are.
_BARE_LIST = re.compile(r"""("(?:\\.|[^"\\])*"|'(?:\\.|[^'\\])*'|#.*)|(?<=\w)(?=\s*\[)""")
_Config = message_classes(_MESSAGES)["Config"]


class TritonConfig:
    def __init__(self, path: Path) -> None:
        try:
            text = _BARE_LIST.sub(lambda found: found[1] or ":", path.read_text("utf-8-sig"))
            config = text_format.Parse(text, _Config(), allow_unknown_field=True)
        except (text_format.ParseError, UnicodeError) as error:
            raise InvalidArgument(f"{str(path)!r} cannot be read: {error}") from None
        used = [name for name in _UNSUPPORTED if getattr(config, name)]
        if used := used + ["reshape" for x in (*config.input, *config.output) if x.reshape]:
            raise InvalidArgument(
                f"{str(path)!r} has {used[0]}, which lockstep lacks, and without which the answers "
                "would differ. Build it into the model, or remove it."
            )
        self.file_name: str = config.default_model_filename
        self._policy = config.version_policy

    def chosen(self, versions: Collection[int]) -> list[int]:
        if self._policy.HasField("specific"):
            return sorted(self._policy.specific.versions)
        if self._policy.HasField("latest"):
            return sorted(versions, reverse=True)[: self._policy.latest.num_versions]
        return sorted(versions)
