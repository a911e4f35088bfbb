"""Gives each primitive a kernel of its own, which fusion then merges with others."""

from __future__ import annotations

import dataclasses

from lockstep.compiler.ir import expressions as ex
from lockstep.compiler.ir import primitives as prim
from lockstep.compiler.ir import sizes
from lockstep.compiler.ir.expressions import Expr, Tensor
from lockstep.compiler.ir.sizes import Index, Shape, Size, loop_indices
from lockstep.compiler.ir.traversal import inline, substitute
from lockstep.compiler.schedule import kernels, serial
from lockstep.compiler.schedule.block_formats import with_quantized_left
from lockstep.compiler.schedule.cpu import block_products as cpu_blocks
from lockstep.compiler.schedule.cpu import products as cpu
from lockstep.compiler.schedule.cpu import winograd
from lockstep.compiler.schedule.cpu.integer_winograd import integer_winograd
from lockstep.compiler.schedule.cpu.integers import in_whole_lanes, without_zero_point
from lockstep.compiler.schedule.cuda import block_products as cuda_blocks
from lockstep.compiler.schedule.cuda import products as cuda
from lockstep.compiler.schedule.cuda.persistent_loops import PersistentLoop, draft_persistent
from lockstep.compiler.schedule.deep_products import in_chunks
from lockstep.compiler.schedule.exact_floats import in_exact_floats
from lockstep.compiler.schedule.formats import Operand
from lockstep.compiler.schedule.kernels import Axes, estimate, variables
from lockstep.compiler.schedule.lookups import with_rearranged_reads
from lockstep.compiler.schedule.minimal_filtering import Method
from lockstep.compiler.schedule.operands import Drafts
from lockstep.compiler.schedule.products import multiply_add
from lockstep.compiler.schedule.ranges import holds, limits_of
from lockstep.compiler.schedule.short_taps import has_short_taps, with_merged_taps
from lockstep.compiler.schedule.thin_convolutions import (
    as_window,
    keep_a_lone_window,
    on_a_subsample,
    on_planes,
    with_taps_as_filters,
)
from lockstep.compiler.schedule.thin_products import without_tiles
from lockstep.dtypes import Array, DType
from lockstep.program.target import CpuTarget

_WORTH_A_STAGE = 64


def draft(step: prim.Compute, drafts: Drafts) -> None:
    at = loop_indices(step.output.shape)
    if 0 in step.output.shape:
        return
    if parts := _in_parts(step, drafts):
        for part in parts:
            draft(part, drafts)
        return
    place, drafts.absorbed = step.output[at], frozenset()
    kernel: kernels.Kernel
    match step:
        case prim.Map():
            kernel = kernels.LoopKernel(place, with_rearranged_reads(step, drafts), variables(at))
        case prim.Reduce():
            if step.is_convolution:
                drafts.depthwise_nodes |= step.origins
                keep_a_lone_window(step, drafts)
            kernel = kernels.LoopKernel(
                place,
                ex.fold(step.operation, step.over, with_rearranged_reads(step, drafts)),
                variables(at),
            )
        case prim.Recurrence():
            kernel = _recurrence(step, drafts)
        case PersistentLoop():
            kernel = draft_persistent(step, drafts)
        case prim.Eliminate():
            kernel = serial.eliminate(step, drafts)
        case prim.Walk():
            drafts.kept.update(x for x in step.inputs if x.data is None)
            kernel = kernels.WalkKernel(place, step.step, variables(at), step.start, step.state)
        case prim.MatMul():
            kernel = _matmul(step, drafts)
        case prim.BlockMatMul():
            kernel = _block_matmul(step, drafts)
        case prim.Conv():
            kernel = integer_winograd(step, drafts) or _convolution(step, drafts)
        case prim.Attention():
            kernel = _attention(step, drafts)
        case prim.Scan():
            kernel = serial.scan(step, drafts)
        case prim.Sort():
            kernel = serial.sort(step)
        case prim.Compact():
            kernel = serial.compact(step)
        case prim.Suppress():
            kernel = serial.suppress(step)
        case prim.Scatter():
            kernel = serial.scatter(step, drafts)
    drafts.add(dataclasses.replace(kernel, origins=step.origins | drafts.absorbed))


def _in_parts(step: prim.Compute, drafts: Drafts) -> list[prim.Compute] | None:
    """Other primitives that give the same result sooner."""
    if isinstance(step, prim.BlockMatMul) and step.quantizes_left:
        return None if cpu_blocks.integer_product(drafts.target) else with_quantized_left(step)
    if isinstance(step, prim.Conv):
        return (
            on_a_subsample(step, drafts)
            or on_planes(step, drafts)
            or as_window(step, drafts)
            or with_taps_as_filters(step, drafts)
            or _in_exact_parts(step, drafts)
        )
    if isinstance(step, prim.MatMul):
        return (
            _in_exact_parts(step, drafts) or without_tiles(step, drafts) or in_chunks(step, drafts)
        )
    return _in_two_stages(step, drafts) if isinstance(step, prim.Reduce) else None


def _in_exact_parts(step: prim.Conv | prim.MatMul, drafts: Drafts) -> list[prim.Compute] | None:
    if step.output.dtype is not DType.INT32 or any(0 in x.shape for x in step.inputs):
        return None
    if isinstance(drafts.target, CpuTarget) and step.inputs[1].data is not None:
        return without_zero_point(step, drafts) or in_whole_lanes(step, drafts)
    if isinstance(drafts.target, CpuTarget) and isinstance(step, prim.MatMul):
        operands = [x[loop_indices(x.shape)] for x in (step.left, step.right)]
        if cpu.has_word_pairs(operands[0], operands[1], step.left.shape[-1], drafts):
            return None
    weights = step.inputs[1].data
    if weights is not None and cuda.multiplies_bytes(weights, drafts.target):
        left = step.inputs[0]
        if holds(DType.UINT8, limits_of(left[loop_indices(left.shape)], drafts)):
            return None
        if parts := without_zero_point(step, drafts):
            return parts
    return in_exact_floats(step, drafts)


def _in_two_stages(step: prim.Reduce, drafts: Drafts) -> list[prim.Compute] | None:
    """Splits the extreme of a whole tensor, which is one task, into those of its rows first."""
    if step.output.size != 1 or step.operation not in ("min", "max"):
        return None
    cut = max(len(step.extents) - 1, 0)
    while cut > 1 and estimate(sizes.product(step.extents[cut:])) < _WORTH_A_STAGE:
        cut -= 1
    rows, length = step.extents[:cut], step.extents[cut:]
    if min(estimate(sizes.product(part)) for part in (rows, length)) < _WORTH_A_STAGE:
        return None
    if not drafts.ledger.allow("reduce_in_stages", step.origins):
        return None
    partial = Tensor(f"{step.output}.rows", step.body.dtype, rows)
    at = (*loop_indices(rows), *loop_indices(length, "r"))
    term = substitute(step.body, sizes.bind_indices(step.over, at))
    return [
        dataclasses.replace(step, output=partial, extents=length, body=term),
        dataclasses.replace(step, extents=rows, body=partial[loop_indices(rows, "r")]),
    ]


def _leading(tensor: Tensor, at: Shape) -> Shape:
    return tuple(
        0 if extent == 1 else index for extent, index in zip(tensor.shape, at, strict=False)
    )


def _matmul(step: prim.MatMul, drafts: Drafts) -> kernels.Kernel:
    *leading, row, _ = loop_indices(step.output.shape)
    column, depth = Index("n", step.output.shape[-1]), Index("k", step.left.shape[-1])
    # Leading axes that share the right operand are just more rows.
    batch = variables(_leading(step.right, tuple(leading)))
    rows = tuple(axis for axis in variables((*leading, row)) if axis not in batch)
    place = step.output[*leading, row, column]
    left, right = _read(step.left, (*leading, row, depth)), step.right[*leading, depth, column]
    stacked = _from_a_stack(right, (column, depth), drafts)
    if stacked is None:
        loops = batch, rows, ()
        return _contraction("matmul", step, place, left, right, loops, column, depth, drafts)
    # The whole stack is packed, and data picks a matrix from that.
    matrix = Index("matrix", stacked.tensor.shape[0])
    right, loops = stacked.tensor[matrix, *stacked.at[1:]], ((matrix,), rows, ())
    kernel = _contraction("matmul", step, place, left, right, loops, column, depth, drafts)
    if not isinstance(kernel, kernels.ContractionKernel):
        return kernel
    return dataclasses.replace(kernels.substitute_in(kernel, {matrix: stacked.at[0]}), batch=batch)


def _from_a_stack(right: Expr, axes: Axes, drafts: Drafts) -> ex.Load | None:
    """The element of constant weights that an operand gathers, if it takes whole matrices."""
    if not isinstance(right, ex.Load) or right.tensor not in drafts.definitions:
        return None
    load = inline(right, drafts.definitions[right.tensor].value)
    if not (isinstance(load, ex.Load) and load.computed and load.tensor.data is not None):
        return None
    is_whole = set(load.at[1:]) == set(axes) and load.tensor.rank == 1 + len(axes)
    is_whole &= sizes.indices_of(load.at[0]).isdisjoint(axes) and load.guard is ex.TRUE
    is_whole &= load.tensor.dtype is right.tensor.dtype and load.tensor.dtype.is_float
    return load if is_whole and not load.may_fault else None


def _block_matmul(step: prim.BlockMatMul, drafts: Drafts) -> kernels.Kernel:
    *rows, _ = loop_indices(step.output.shape)
    column, depth = Index("n", step.output.shape[-1]), Index("k", step.weights.shape[1])
    batch: Axes = ()
    matrix: Size = 0
    if step.chosen is not None:
        last = step.weights.shape[0] // column.extent - 1
        batch, matrix = (
            variables((rows[0],)),
            sizes.clamp(ex.to_size(step.chosen[rows[0]]), 0, last),
        )
    left = _read(step.left, (*rows, depth))
    integers = cpu_blocks.integer_product(drafts.target) if step.quantizes_left else None
    kernel = kernels.ContractionKernel(
        place=step.output[*rows, column],
        value=ex.Accumulator(left.dtype),
        product=integers or multiply_add(left.dtype),
        batch=batch,
        rows=variables(tuple(rows))[len(batch) :],
        column=column,
        taps=(),
        depth=depth,
        left=Operand.of(left),
        right=Operand.of(ex.const(0, left.dtype)),
        panel=0,
        name="matmul",
        origins=step.origins,
    )
    if isinstance(drafts.target, CpuTarget):
        return cpu_blocks.with_weights(kernel, step.weights, matrix, drafts)
    return cuda_blocks.with_weights(kernel, step.weights, matrix, drafts)


def _convolution(step: prim.Conv, drafts: Drafts) -> kernels.Kernel:
    sample, _, *position = loop_indices(step.output.shape)
    filters, channels, *window = step.weights.shape
    (group,) = loop_indices([step.groups], "g")
    column, depth = Index("n", filters // step.groups), Index("k", channels)
    taps = loop_indices(window, "t")
    axes = zip(position, taps, step.strides, step.dilations, strict=True)
    padded = tuple(p * stride + tap * dilation for p, tap, stride, dilation in axes)
    output_channel = group * column.extent + column
    place = step.output[sample, output_channel, *position]
    # The matrix unit does all the products sooner than vectors do a quarter of them.
    method = None if drafts.rounds_for_amx else winograd.method_for(step, drafts.target)
    importance = None if method is None else winograd.channel_importance(step)
    if method and importance is not None and drafts.ledger.allow("winograd", step.origins):
        return _winograd(step, method, importance, place, column, depth, drafts)
    if has_short_taps(step):
        left, right, depth = with_merged_taps(step, sample, padded, column, taps, drafts)
        taps = taps[:-1]
    else:
        left = _pixel(step, sample, group * channels + depth, padded)
        if isinstance(left, ex.Load) and left.guard is ex.FALSE:
            # Every window lies in the padding, whose zeros an infinite weight still turns into NaN.
            zero = ex.const(step.fill, left.dtype)
            left = drafts.define("zeros", left.dtype, (channels,), lambda _: zero, step.origins)[
                depth
            ]
        right = step.weights[output_channel, depth, *taps]
    loops = variables((group,)), variables((sample, *position)), variables(taps)
    return _contraction("conv", step, place, left, right, loops, column, depth, drafts)


def _winograd(
    step: prim.Conv,
    method: Method,
    importance: Array,
    place: Expr,
    column: Index,
    depth: Index,
    drafts: Drafts,
) -> kernels.Kernel:
    sample, _, *position = loop_indices(step.output.shape)
    taps, axes = loop_indices(step.weights.shape[2:], "t"), winograd.sliding_axes(step)
    sliding = variables(tuple(position[axis] for axis in axes))
    reach = [tiling.reach(x.extent) for tiling, x in zip(method.tilings, sliding, strict=True)]
    padded = variables(loop_indices(reach, "p"))
    tiled = dict(zip(axes, padded, strict=True))
    source = tuple(tiled.get(axis, x * step.strides[axis]) for axis, x in enumerate(position))
    walk = sample, *[tiled.get(axis, x) for axis, x in enumerate(position)], depth
    patch = drafts.strided(_pixel(step, sample, depth, source), variables(walk), step.origins)
    shifted = tuple(position[axis] + taps[axis] * step.dilations[axis] for axis in axes)
    left = substitute(patch, sizes.bind_indices(padded, shifted))
    right = step.weights[column, depth, *taps]
    loops = (), variables((sample, *position)), variables(taps)
    direct = _contraction(
        "conv", step, place, left, right, loops, column, depth, drafts, is_plain=True
    )
    assert isinstance(direct, kernels.ContractionKernel) and step.weights.data is not None

    values = method.transformed(step.weights.data)
    point = Index("q", values.shape[1])
    filters = cpu.packed_in_panels(
        values, direct.product, (), column, (point, depth), direct.panel, drafts
    )
    scales = Tensor(f"{step.weights}.importance", left.dtype, importance.shape, importance)
    drafts.layouts.fix_row_major(scales)
    return kernels.WinogradKernel(
        **vars(direct),
        method=method,
        sliding=sliding,
        padded=padded,
        point=point,
        patch=patch,
        filters=filters.load,
        importance=ex.Load(scales, (depth,), ex.TRUE),
    )


def _pixel(step: prim.Conv, sample: Size, channel: Size, padded: Shape) -> Expr:
    source = tuple(index - pad for index, pad in zip(padded, step.pads, strict=True))
    inside = ex.all_of(map(ex.within, source, step.image.shape[2:]))
    return _read(step.image, (sample, channel, *source), inside)


def _read(tensor: Tensor, at: Shape, guard: Expr = ex.TRUE) -> Expr:
    """A load even where the element is known, as a contraction reads its operands from memory."""
    if 0 in tensor.shape:
        return ex.const(0, tensor.dtype)
    return ex.Load(tensor, _leading(tensor, at), guard)


def _contraction(
    name: str,
    step: prim.Compute,
    place: Expr,
    left: Expr,
    right: Expr,
    loops: tuple[Axes, Axes, Axes],
    column: Index,
    depth: Index,
    drafts: Drafts,
    *,
    is_plain: bool = False,
) -> kernels.Kernel:
    """The kernel of a matmul or a convolution.

    On the CPU, one that `is_plain` multiplies and adds in the operands' own type.
    """
    batch, rows, taps = loops
    dtype = left.dtype
    if any(0 in operand.shape for operand in step.inputs):
        at = loop_indices(step.output.shape)
        return kernels.LoopKernel(step.output[at], ex.const(0, dtype), variables(at))
    kernel = kernels.ContractionKernel(
        place=place,
        value=ex.Accumulator(dtype),
        product=multiply_add(dtype),
        batch=batch,
        rows=rows,
        column=column,
        taps=taps,
        depth=depth,
        left=Operand.of(left),
        right=Operand.of(right),
        panel=0,
        name=name,
        fill=step.fill if isinstance(step, prim.Conv) else 0,
        origins=step.origins,
    )
    if isinstance(drafts.target, CpuTarget):
        return cpu.with_product(kernel, drafts, () if is_plain else cpu.PRODUCTS)
    return cuda.with_product(kernel, drafts)


def _attention(step: prim.Attention, drafts: Drafts) -> kernels.Kernel:
    *leading, score_row, score_column = loop_indices(step.scores_shape)
    row, column = Index("m", step.output.shape[-2]), Index("n", step.output.shape[-1])
    position, depth = Index("p", step.key.shape[-1]), Index("k", step.query.shape[-1])
    batch = variables(tuple(leading))

    def operand(tensor: Tensor, outer: Index, inner: Index, at: Shape) -> Operand:
        walk = (*batch[:1], outer, *batch[1:], inner)
        if step.span and outer is position:
            # A converted copy of a cache would cost its whole capacity.
            return drafts.as_encoded(tensor[*leading, *at], walk, step.origins)
        return Operand.of(drafts.strided(tensor[*leading, *at], walk, step.origins))

    renamed = sizes.bind_indices((score_row, score_column), (row, position))
    first_key, end_key = [substitute(x, renamed) for x in step.span] if step.span else (None, None)
    kernel = kernels.AttentionKernel(
        place=step.output[*leading, row, column],
        value=ex.Accumulator(step.score.dtype),
        product=multiply_add(step.score.dtype),
        batch=batch,
        row=row,
        column=column,
        position=position,
        depth=depth,
        query=operand(step.query, row, depth, (row, depth)),
        key=operand(step.key, position, depth, (depth, position)),
        values=operand(step.value, position, column, (position, column)),
        score=substitute(step.score, renamed),
        clears_nan=step.clears_nan,
        allows_empty_rows=step.allows_empty_rows,
        sink=step.sink,
        first_key=first_key,
        end_key=end_key,
    )
    if isinstance(drafts.target, CpuTarget):
        return kernel
    return cuda.with_product_as_stored(kernel, drafts.context)


def _recurrence(step: prim.Recurrence, drafts: Drafts) -> kernels.Kernel:
    heads = loop_indices(step.output.shape[:2])
    row, column = map(Index, ("m", "n"), step.output.shape[2:])
    token, reader, depth = map(Index, ("t", "q", "k"), step.query.shape[2:])
    drafts.layouts.fix_row_major(step.output)
    return kernels.RecurrenceKernel(
        place=step.output[*heads, row, column],
        value=step.initial[*heads, depth, column],
        heads=variables(heads),
        row=row,
        column=column,
        depth=depth,
        token=token,
        reader=reader,
        query=step.query[*heads, token, reader, depth],
        key=step.key[*heads, token, depth],
        update=step.value[*heads, token, column],
        decay=step.decay[*heads, token, depth] if step.decay else ex.const(1, step.output.dtype),
        rate=step.rate[*heads, token] if step.rate else None,
    )
