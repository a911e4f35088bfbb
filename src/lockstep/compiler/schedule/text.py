"""A readable text form of schedules, for people."""

from __future__ import annotations

import textwrap
from collections.abc import Iterator, Sequence

from lockstep.compiler.ir.text import format_expression
from lockstep.compiler.schedule.kernels import CopiesKernel, MatVecKernel, ProductKernel, loops_of
from lockstep.compiler.schedule.parameters import Instance
from lockstep.compiler.schedule.steps import Schedule, Segment


def format_schedule(schedule: Schedule, labels: Sequence[str]) -> str:
    lines = []
    for step in schedule.steps:
        if isinstance(step, Segment):
            lines.append("segment")
            inner = list(_segment(step, labels))
        else:
            lines.append(
                f"{type(step.barrier).__name__.lower()}  # {_nodes(step.barrier.origins, labels)}"
            )
            inner = [format_schedule(block, labels) for block in step.blocks]
        lines += [textwrap.indent(text, "    ") for text in inner]
    return "\n".join([*lines, f"return {', '.join(map(str, schedule.outputs))}"])


def _segment(segment: Segment, labels: Sequence[str]) -> Iterator[str]:
    for group in segment.groups:
        for kernel in group:
            beside = "" if kernel is group[0] else "at the same time, "
            yield f"{beside}{kernel.template.kernel.kind}  # {_nodes(kernel.origins, labels)}"
            yield from (f"    {line}" for line in _kernel(kernel))
    for members in segment.bins:
        yield f"bin {', '.join(f'{buffer} ({size} bytes)' for buffer, size in members.items())}"


def _kernel(instance: Instance) -> Iterator[str]:
    template, kernel = instance.template, instance.template.kernel
    buffers = zip(template.buffers, instance.buffers, strict=True)
    sizes = zip(template.sizes, instance.sizes, strict=True)
    arguments = [f"{name}: {x.dtype} = {x}" for name, x in buffers]
    yield f"with {', '.join(arguments + [f'{name} = {x}' for name, x in sizes])}"
    if instance.chosen != 1:
        yield f"if {instance.chosen}"
    summed = sorted(loops_of(kernel) - set(kernel.axes), key=str)
    yield f"for {', '.join(f'{x} < {x.extent}' for x in (*kernel.axes, *summed))}"
    if isinstance(kernel, ProductKernel):
        for x in kernel.operands:
            yield f"operand in {x.format.name}: {', '.join(map(format_expression, x.loads))}"
        yield f"product {kernel.product.name}"
    if isinstance(kernel, MatVecKernel) and kernel.norm is not None:
        yield f"one row is {format_expression(kernel.norm)}"
    if isinstance(kernel, MatVecKernel) and kernel.gate is not None:
        yield f"one row also computes {format_expression(kernel.gate)}"
    for store in kernel.copies if isinstance(kernel, CopiesKernel) else [kernel]:
        yield f"{format_expression(store.place)} = {format_expression(store.value)}"


def _nodes(origins: frozenset[int], labels: Sequence[str]) -> str:
    return "; ".join(labels[origin] for origin in sorted(origins))
