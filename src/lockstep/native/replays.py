"""Lends a recorded run to the C library, which then repeats it without Python."""

from __future__ import annotations

import ctypes
import functools
from collections.abc import Sequence

from lockstep.dtypes import DType
from lockstep.native import interface as c
from lockstep.native.elements import is_packed, number_of
from lockstep.runtime.loaded import LoadedProgram
from lockstep.runtime.replay import NativeReplay


def is_replayable(variant: LoadedProgram) -> bool:
    signature = variant.program.signature
    return (
        variant.can_replay
        and variant.device.name == "cpu"
        and not any(is_packed(port.type.stored) for port in (*signature.inputs, *signature.outputs))
    )


def lend_replay(host: c.Host, variant: LoadedProgram, input_order: Sequence[int]) -> int:
    """The address of a `Recording`, or 0. `input_order` has each input's position in the model."""
    if (loan := variant.device.lend(variant)) is None:
        return 0
    lane, replay = loan
    dtypes = [port.type.stored for port in variant.program.signature.inputs]
    recording = _recording(replay, dtypes, input_order)
    give_back = functools.partial(variant.device.idle.append, lane)
    recording.loan = host.hold((recording, replay, variant), give_back)
    return ctypes.addressof(recording)


def _recording(
    replay: NativeReplay, dtypes: list[DType], input_order: Sequence[int]
) -> c.Recording:
    tensors = [*((replay.input_shapes[i], dtypes[i]) for i in input_order), *replay.outputs]
    numbers = {position: number for number, position in enumerate(input_order)}
    patches = [c.Patch(word=word, tensor=numbers.get(x, x)) for word, x in replay.patches]
    stages = [
        c.Stage(launch=x.launch, launcher=x.launcher, condition=x.condition, outcome=x.outcome)
        for x in replay.stages
    ]
    return c.Recording(
        layouts=c.array_of(c.Layout, [_layout(*tensor) for tensor in tensors]),
        patches=c.array_of(c.Patch, patches),
        patch_count=len(patches),
        stages=c.array_of(c.Stage, stages),
        stage_count=len(stages),
        fault_words=replay.fault_words,
        fault_word_count=len(replay.fault_words),
    )


def _layout(shape: tuple[int, ...] | None, dtype: DType) -> c.Layout:
    if shape is None:
        return c.Layout(rank=-1)
    sizes = c.array_of(ctypes.c_int64, shape)
    return c.Layout(rank=len(shape), shape=sizes, element_type=number_of(dtype))
