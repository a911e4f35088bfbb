"""The geometry of a sliding window, shared by convolution and pooling."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from lockstep.compiler.ir import expressions as ex
from lockstep.compiler.ir import sizes
from lockstep.compiler.ir.expressions import Expr
from lockstep.compiler.ir.sizes import Shape, Size
from lockstep.compiler.lowering.builder import Builder
from lockstep.compiler.ops.shared.attributes import require_choice

_AUTO_PADS = ("NOTSET", "VALID", "SAME_UPPER", "SAME_LOWER")
# Up to this width, a loop of a fixed length gains more than the taps outside the axis cost.
WIDEST_WHOLE_WINDOW = 64


@dataclass(frozen=True)
class Window:
    """A sliding window, with an entry for each spatial axis. `before` and `after` are the padding.

    If it `overhangs`, the last window may reach beyond the padding.
    """

    image: Shape
    taps: tuple[int, ...]
    strides: tuple[int, ...]
    dilations: tuple[int, ...]
    before: Shape
    after: Shape
    output: Shape
    overhangs: bool

    def source(self, position: Shape, tap: Shape) -> Shape:
        """Where in the image a tap of the window at `position` lies."""
        axes = zip(position, tap, self.strides, self.dilations, self.before, strict=True)
        return tuple(p * stride + t * dilation - pad for p, t, stride, dilation, pad in axes)

    def inside(self, source: Shape) -> Expr:
        """Whether a result of `source` is a pixel. Only ends that a window can pass are tested."""
        axes = zip(source, self.image, self.after, strict=True)
        return ex.all_of(
            ex.within(index, extent) if self.overhangs or after != 0 else ex.at_most(0, index)
            for index, extent, after in axes
        )

    @property
    def steps(self) -> Shape:
        """The extents of a loop over the taps that can meet a pixel, however wide the window is."""
        return tuple(
            sizes.minimum(taps, sizes.maximum(sizes.ceil_divide(extent, dilation), 1))
            if taps > WIDEST_WHOLE_WINDOW
            else taps
            for taps, extent, dilation in zip(self.taps, self.image, self.dilations, strict=True)
        )

    def visit(self, position: Shape, step: Shape) -> tuple[Shape, Expr]:
        """Where one of the `steps` lies in the image, and whether that is a pixel."""
        starts = self.source(position, (0,) * len(step))
        axes = zip(starts, self.dilations, self.taps, self.steps, strict=True)
        skipped = [
            0 if steps == taps else sizes.clamp(sizes.ceil_divide(-start, gap), 0, taps - steps)
            for start, gap, taps, steps in axes
        ]
        source = self.source(position, tuple(x + y for x, y in zip(skipped, step, strict=True)))
        return source, self.inside(source)


def sliding_window(
    b: Builder,
    image: Shape,
    taps: Sequence[int],
    *,
    auto_pad: str = "NOTSET",
    dilations: Sequence[int] | None = None,
    pads: Sequence[int] | None = None,
    strides: Sequence[int] | None = None,
    ceil_mode: int = 0,
) -> Window:
    require_choice(b, "auto_pad", auto_pad or "NOTSET", _AUTO_PADS)
    rank = len(image)
    strides, dilations = strides or [1] * rank, dilations or [1] * rank
    pads = pads if pads and auto_pad in ("NOTSET", "") else [0] * 2 * rank
    if {len(taps), len(strides), len(dilations), len(pads) / 2} != {rank}:
        raise b.invalid(f"its window, strides, dilations and pads must cover {rank} spatial axes")
    if min([*taps, *strides, *dilations], default=1) < 1 or min(pads, default=0) < 0:
        raise b.invalid("its window, strides and dilations must be positive, its pads not negative")
    before, after, output = [], [], []
    for axis, (extent, stride) in enumerate(zip(image, strides, strict=True)):
        span = (taps[axis] - 1) * dilations[axis] + 1
        padding: tuple[Size, Size] = pads[axis], pads[rank + axis]
        if auto_pad.startswith("SAME"):
            count = sizes.ceil_divide(extent, stride)
            needed = sizes.maximum((count - 1) * stride + span - extent, 0)
            padding = needed // 2, needed - needed // 2
            padding = padding if auto_pad == "SAME_UPPER" else (padding[1], padding[0])
        else:
            count = _window_count(extent, span, stride, padding, bool(ceil_mode))
            problem = f"a window of {span} does not fit into the padded image of size {{}}"
            b.require(ex.at_most(0, count), problem, image)
        before.append(padding[0])
        after.append(padding[1])
        output.append(count)
    steps = tuple(strides), tuple(dilations)
    ends = tuple(before), tuple(after)
    return Window(image, tuple(taps), *steps, *ends, tuple(output), bool(ceil_mode))


def _window_count(extent: Size, span: int, stride: int, padding: Shape, overhang: bool) -> Size:
    room = extent + padding[0] + padding[1] - span
    if not overhang:
        return room // stride + 1
    # The last window may hang over the end, but must start before the trailing padding.
    rounded_up = sizes.ceil_divide(room, stride) + 1
    starts = sizes.ceil_divide(extent + padding[0], stride)
    return sizes.maximum(sizes.minimum(rounded_up, starts), rounded_up - 1)
