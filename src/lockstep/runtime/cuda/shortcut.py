"""Repeats a run on the GPU with new arrays of the same shapes: copy in, replay, copy out."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from lockstep.runtime.cuda.workspace import CudaWorkspace
from lockstep.runtime.segments import Recording
from lockstep.runtime.values import Value


class StagedRun:
    """Keeps the device memory of a run that was one segment, so that its graph stays right.

    `inputs` has an entry for each feed, None where there is none.
    """

    def __init__(
        self,
        workspace: CudaWorkspace,
        recording: Recording,
        inputs: Sequence[Value | None],
        outputs: Sequence[Value],
    ) -> None:
        self._workspace, self._recording = workspace, recording
        self._shapes = [x and x.shape for x in inputs]
        self._inputs = [x and _on_device(x) for x in inputs]
        self._outputs = list(map(_on_device, outputs))
        self.may_fault = recording.state.segment.may_fault

    def run(self, feeds: Sequence[Any]) -> list[Any] | None:
        """None if this run differs from the recorded one. It has changed nothing then."""
        workspace = self._workspace
        if workspace.generation != self._recording.generation:
            return None
        for shape, feed in zip(self._shapes, feeds, strict=True):
            if (feed.shape if type(feed) is np.ndarray else feed) != shape:
                return None
        for value, feed in zip(self._inputs, feeds, strict=True):
            if value is not None and value.address is not None:
                workspace.upload(value.address, feed)
        workspace.relaunch(self._recording)
        return workspace.download(self._outputs)


def _on_device(value: Value) -> Value:
    """Without the caller's array, which must be free to go."""
    return Value(value.shape, value.dtype, None, value.address, value.owner)
