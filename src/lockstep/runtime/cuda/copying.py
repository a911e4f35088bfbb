"""Copies between tensors of any layout, on the host or on a GPU."""

from __future__ import annotations

import ctypes
import functools
import math
from typing import Any

import numpy as np

from lockstep.dtypes import Array, DType
from lockstep.program.memory import address_of
from lockstep.runtime.cuda.card import Card, open_card
from lockstep.runtime.cuda.driver import DEFAULT_STREAM
from lockstep.runtime.native import word_address, words
from lockstep.runtime.tensors import GpuTensor, Tensor, bounds_of, dtype_of, gpu_of, overlap

_THREADS, _MOST_BLOCKS = 256, 1 << 16
# Axes of one element are left out, and no tensor has so many others.
_MOST_AXES = 64

# `axes` holds an extent, a target stride and a source stride for each axis, the innermost first.
# Elements move byte by byte, since neither side need be aligned.
STRIDED_COPY = f"""
.version 6.3
.target sm_50
.address_size 64

.visible .entry strided_copy(
    .param .u64 p_target, .param .u64 p_source, .param .u64 p_count, .param .u64 p_itemsize,
    .param .u64 p_rank, .param .align 8 .b8 p_axes[{24 * _MOST_AXES}]
) {{
    .reg .pred %done;
    .reg .b16 %byte;
    .reg .b32 %block, %blocks, %thread, %threads;
    .reg .b64 %element, %count, %step, %to, %from, %rest, %left, %axis, %extent, %index, %stride;

    mov.u32 %block, %ctaid.x;
    mov.u32 %blocks, %nctaid.x;
    mov.u32 %thread, %tid.x;
    mov.u32 %threads, %ntid.x;
    cvt.u64.u32 %element, %thread;
    mad.wide.u32 %element, %block, %threads, %element;
    mul.wide.u32 %step, %blocks, %threads;
    ld.param.u64 %count, [p_count];
NEXT_ELEMENT:
    setp.ge.u64 %done, %element, %count;
    @%done ret;
    ld.param.u64 %to, [p_target];
    ld.param.u64 %from, [p_source];
    ld.param.u64 %left, [p_rank];
    mov.u64 %axis, p_axes;
    mov.u64 %rest, %element;
NEXT_AXIS:
    ld.param.u64 %extent, [%axis];
    rem.u64 %index, %rest, %extent;
    div.u64 %rest, %rest, %extent;
    ld.param.u64 %stride, [%axis+8];
    mad.lo.s64 %to, %index, %stride, %to;
    ld.param.u64 %stride, [%axis+16];
    mad.lo.s64 %from, %index, %stride, %from;
    add.u64 %axis, %axis, 24;
    sub.u64 %left, %left, 1;
    setp.eq.u64 %done, %left, 0;
    @!%done bra NEXT_AXIS;
    ld.param.u64 %left, [p_itemsize];
NEXT_BYTE:
    ld.u8 %byte, [%from];
    st.u8 [%to], %byte;
    add.u64 %from, %from, 1;
    add.u64 %to, %to, 1;
    sub.u64 %left, %left, 1;
    setp.eq.u64 %done, %left, 0;
    @!%done bra NEXT_BYTE;
    add.u64 %element, %element, %step;
    bra NEXT_ELEMENT;
}}
"""


@functools.cache
def _strided_copy(card: Card) -> int:
    module = card.driver.handle("cuModuleLoadData", STRIDED_COPY.encode())
    return card.driver.handle("cuModuleGetFunction", module, b"strided_copy")


def queue_copy(card: Card, target: GpuTensor, source: GpuTensor, stream: int) -> None:
    """Both are on this card, whose context is entered. They have one shape, and do not overlap."""
    if not (count := math.prod(source.shape)):
        return
    if target.is_dense and source.is_dense:
        card.driver.call(
            "cuMemcpyDtoDAsync_v2", target.address, source.address, source.nbytes, stream
        )
        return
    axes = [x for x in zip(source.shape, target.strides, source.strides, strict=True) if x[0] > 1]
    scalars = [target.address, source.address, count, source.dtype.itemsize, len(axes)]
    record, pointers = words(len(scalars) + 3 * _MOST_AXES), words(len(scalars) + 1)
    values = scalars + [word for axis in reversed(axes) for word in axis]
    record[: len(values)] = values
    pointers[:] = [word_address(record, position) for position in range(len(pointers))]
    grid, block = (min(-(-count // _THREADS), _MOST_BLOCKS), 1, 1), (_THREADS, 1, 1)
    arguments = ctypes.addressof(pointers)
    card.driver.call(
        "cuLaunchKernel", _strided_copy(card), *grid, *block, 0, stream, arguments, None
    )


def new_tensor(shape: tuple[int, ...], dtype: DType, gpu: int | None) -> Tensor:
    """Dense and uninitialized. Without a `gpu` it is on the host."""
    if gpu is None:
        return np.empty(shape, dtype.numpy)
    card = open_card(gpu)
    with card.entered():
        memory = card.allocate(math.prod(shape) * dtype.itemsize)
    return GpuTensor.dense(gpu, memory.handle, shape, dtype, memory)


def clone(source: Tensor, gpu: int | None) -> Any:
    """A dense copy: an array, or with a `gpu` a tensor on that card."""
    target = new_tensor(source.shape, dtype_of(source), gpu)
    assign(target, source)
    return target


def assign(target: Tensor, source: Tensor) -> None:
    """Returns when the copy is complete. The two have one shape and type, and may overlap."""
    if 0 in source.shape:
        return
    if not isinstance(source, GpuTensor):
        if isinstance(target, GpuTensor):
            _upload(target, source)
        else:
            np.copyto(target, source)
    elif not isinstance(target, GpuTensor):
        _download(target, source)
    elif target.gpu != source.gpu:
        assign(target, clone(source, None))
    else:
        if overlap(bounds_of(target), bounds_of(source)):
            source = clone(source, gpu_of(source))
        card = open_card(target.gpu)
        with card.entered():
            queue_copy(card, target, source, DEFAULT_STREAM)
            card.driver.call("cuStreamSynchronize", DEFAULT_STREAM)


def _upload(target: GpuTensor, source: Array) -> None:
    if not target.is_dense:
        assign(target, clone(source, target.gpu))
        return
    dense = np.asarray(source, target.dtype.numpy, order="C")
    _transfer("cuMemcpyHtoDAsync_v2", target.address, address_of(dense), target)


def _download(target: Array, source: GpuTensor) -> None:
    if not source.is_dense:
        assign(target, clone(source, source.gpu))
    elif not (target.flags.c_contiguous and target.dtype.isnative):
        assign(target, clone(source, None))
    else:
        _transfer("cuMemcpyDtoHAsync_v2", address_of(target), source.address, source)


def _transfer(function: str, target: int, source: int, tensor: GpuTensor) -> None:
    card = open_card(tensor.gpu)
    with card.entered():
        card.driver.call(function, target, source, tensor.nbytes, DEFAULT_STREAM)
        card.driver.call("cuStreamSynchronize", DEFAULT_STREAM)
