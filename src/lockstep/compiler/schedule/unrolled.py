"""Gives the steps of an unrolled loop one template, where they differ only in their offsets.

An exporter unrolls a recurrence over time, or a detector over its classes, and each step reads
another slice. With those offsets as constants, each step would be compiled on its own.
"""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace

from lockstep.compiler.ir import expressions as ex
from lockstep.compiler.ir import sizes
from lockstep.compiler.ir.sizes import Size, Symbol
from lockstep.compiler.ir.traversal import transform
from lockstep.compiler.schedule.kernels import map_expressions, substitute_in
from lockstep.compiler.schedule.parameters import Instance, Template
from lockstep.compiler.schedule.steps import HostStep, Schedule, Segment

# Fewer templates than this compile quickly enough, and keep their constants.
_FEWEST_STEPS = 20


@dataclass(frozen=True)
class Shared:
    """A template whose last parameters are `values`, in the sizes of the one that it replaces."""

    template: Template
    values: tuple[Size, ...]


def share_templates(schedule: Schedule) -> Schedule:
    families: dict[Template, dict[Template, tuple[Size, ...]]] = defaultdict(dict)
    if len(templates := dict.fromkeys(templates_in(schedule))) >= _FEWEST_STEPS:
        for template in templates:
            general = _with_offsets_as_parameters(template)
            families[general.template][template] = general.values
    shared: dict[Template, Shared] = {}
    for template, members in families.items():
        if len(members) >= _FEWEST_STEPS:
            shared |= _with_alignment(template, members)
    return rewritten(schedule, shared) if shared else schedule


def templates_in(schedule: Schedule) -> Iterator[Template]:
    for step in schedule.steps:
        if isinstance(step, Segment):
            yield from (kernel.template for kernel in step.kernels)
        else:
            yield from (template for block in step.blocks for template in templates_in(block))


def _with_offsets_as_parameters(template: Template) -> Shared:
    parameters: dict[Size, Symbol] = {}
    invariant = frozenset(template.sizes)

    def visit(node: ex.Expr) -> ex.Expr:
        if not isinstance(node, ex.Load):
            return node
        (position,) = node.at
        terms = sizes.terms_of(position)
        offset = sizes.from_terms(x for x in terms if all(y.leaves <= invariant for y in x[0]))
        if offset == 0 or sizes.low(offset) < 0:
            return node
        name = f"size{len(invariant) + len(parameters)}"
        parameter = parameters.setdefault(offset, Symbol(name, 0, sizes.INT64_MAX))
        return ex.Load(node.tensor, (position - offset + parameter,), node.guard)

    kernel = map_expressions(template.kernel, lambda root: transform(root, visit))
    general = replace(template, kernel=kernel, sizes=(*template.sizes, *parameters.values()))
    return Shared(general, tuple(parameters))


def _with_alignment(
    template: Template, members: Mapping[Template, tuple[Size, ...]]
) -> dict[Template, Shared]:
    """One template for all members, in which each offset's common factor stays a constant."""
    factors = [math.gcd(*map(sizes.content, x)) for x in zip(*members.values(), strict=True)]
    parameters = template.sizes[len(template.sizes) - len(factors) :]
    scaled = zip(parameters, factors, strict=True)
    kernel = substitute_in(template.kernel, {x: x * factor for x, factor in scaled})
    aligned = replace(template, kernel=kernel)
    return {
        member: Shared(aligned, tuple(map(sizes.floor_divide, offsets, factors)))
        for member, offsets in members.items()
    }


def rewritten(schedule: Schedule, shared: Mapping[Template, Shared]) -> Schedule:
    def instance(kernel: Instance) -> Instance:
        if (common := shared.get(kernel.template)) is None:
            return kernel
        values = (*kernel.sizes, *map(kernel.size_of, common.values))
        return replace(kernel, template=common.template, sizes=values)

    def step(old: Segment | HostStep) -> Segment | HostStep:
        if isinstance(old, HostStep):
            return replace(old, blocks=tuple(rewritten(x, shared) for x in old.blocks))
        return replace(old, groups=[list(map(instance, group)) for group in old.groups])

    return replace(schedule, steps=tuple(map(step, schedule.steps)))
