"""Whole graphs: a few moves, each on a recent value, some of them inside If and Loop."""

import operator

import numpy as np
from hypothesis import strategies
from onnx import helper

from fuzzing import folding, layers, moving, pointwise, products
from fuzzing.sketch import BOOL, F32, FEEDS, I64, TYPES, Sketch, each, fixed, is_fixed, need, volume

_TRIES = 6


def _plain_move(s, x):
    return s.choose(*_PLAIN_MOVES)(s, x)


def _like(s, x, original):
    y = s.cast(_plain_move(s, x), original.dtype)
    need(y.shape == original.shape)
    return y


def _same_shape(s, x):
    """A few moves after which the shape and the type are those of `x`."""
    y = x
    for _ in range(s.between(0, _TRIES)):
        y = s.attempt(_like, y, x) or y
    return y


def _subgraph(s, nodes, inputs, outputs):
    outputs = [s.helper("Identity", [x]) for x in outputs]
    declared = [x.info([] if x.shape == () else None) for x in inputs]
    return helper.make_graph(nodes, "inner", declared, [x.info() for x in outputs])


def _is_positive(s, x):
    total = s.helper("ReduceSum", [s.cast(x, F32)], (), keepdims=0)
    return s.helper("Greater", [total, s.constant(0.1, F32)], dtype=BOOL)


def branch(s, x):
    """Where the condition is fed, the shapes of the two results may differ."""
    taken = [s.chance(0.5) for _ in range(FEEDS)] if s.chance(0.7) else None
    condition = s.fed([np.array(flag) for flag in taken]) if taken else _is_positive(s, x)
    graphs, shapes = {}, []
    for name in ("then_branch", "else_branch"):
        with s.nested() as nodes:
            y = s.attempt(s.choose(branch, loop), x) if s.chance(0.1) else None
            y = s.cast(y or (taken and s.attempt(_plain_move, x)) or _same_shape(s, x), x.dtype)
            need(y.shape is not None and y.rank == x.rank and (taken or y.shape == x.shape))
            graphs[name] = _subgraph(s, nodes, [], [y])
            shapes.append(y.shape)
    flags = tuple(taken or [True] * FEEDS)
    shape = tuple(
        each(lambda f, a, b: a if f else b, flags, *pair) for pair in zip(*shapes, strict=True)
    )
    return s.node("If", [condition], shape, x.dtype, **graphs)


def loop(s, x):
    """It carries a value and one that grows or is swapped with it, and stacks a third."""
    trips = tuple(s.between(0, 3) for _ in range(FEEDS)) if s.chance(0.6) else fixed(3)[0]
    grows, stops_early = x.rank and s.chance(0.25), s.chance(0.2)
    with s.nested() as nodes:
        step, going = s.new_value(I64, ()), s.new_value(BOOL, ())
        first, second = (s.new_value(x.dtype, x.shape) for _ in range(2))
        s.values += [first, step]
        y = first
        if x.dtype != BOOL and s.chance(0.4):
            y = s.node("Add", [y, s.cast(step, x.dtype)])
        y = _same_shape(s, y)
        other = s.helper("Concat", [second, y], axis=0) if grows else s.choose(first, second, y)
        results = [y, other] if grows or s.chance(0.7) else [second, y]
        stacked = s.attempt(_plain_move, y) or y
        need(stacked.shape is not None)
        outputs = [_is_positive(s, y) if stops_early else going, *results, stacked]
        body = _subgraph(s, nodes, [step, going, first, second], outputs)
    count = s.helper("Squeeze", [s.sizes([trips])], ())
    operands = [count, s.constant(True, BOOL), x, s.operand(x.shape, x.dtype)]
    second_shape = x.shape
    if grows:
        length = each(operator.mul, x.shape[0], each(operator.add, trips, 1))
        second_shape = None if stops_early else moving.with_extent(x, 0, length)
    stack = None if stops_early or 0 in trips else (trips, *stacked.shape)
    # ONNX leaves open the shape of a stack of nothing.
    s.is_portable &= 0 not in trips
    kinds = [(x.dtype, x.shape), (x.dtype, second_shape), (stacked.dtype, stack)]
    return s.several("Loop", operands, kinds, body=body)[0]


def _weighted(*tables):
    return [move for table in tables for move, weight in table.items() for _ in range(weight)]


_PLAIN_MOVES = _weighted(pointwise.MOVES, moving.MOVES, folding.MOVES, products.MOVES, layers.MOVES)
_MOVES = _PLAIN_MOVES + _weighted({branch: 2, loop: 2})
_SHARING_MOVES = _weighted(moving.MOVES, {branch: 4, loop: 2})


def _first_input(s):
    shape = ()
    for _ in range(s.choose(2, 3, 4, 1, 2, 3, 4, 0, 5)):
        extent = s.extent()
        shape += (extent if max(volume((*shape, extent))) < 12_000 else fixed(1)[0],)
    if is_fixed(*shape) and s.chance(0.15):
        # Constants are folded before the judge can bound their rounding.
        s.is_portable = False
        s.values.append(s.weight(shape, s.choose(*TYPES)))
        return s.values[-1]
    return s.input(shape, s.choose(*TYPES))


def _names_read(nodes):
    for node in nodes:
        yield from node.input
        for attribute in node.attribute:
            yield from _names_read(attribute.g.node)


def _fan_out(s, x):
    """Several readers of one value, of the kinds that may share its memory or repeat it."""
    for _ in range(s.between(2, 4)):
        s.attempt(s.choose(*_SHARING_MOVES), x)


def generate(random):
    """A valid model with its feeds."""
    s = Sketch(random)
    last = s.node("Identity", [_first_input(s)]) if s.chance(0.1) else _first_input(s)
    for _ in range(s.between(1, 7)):
        for _ in range(_TRIES):
            known = [x for x in s.values if x.shape is not None]
            x = s.choose(*known) if last.shape is None or s.chance(0.2) else last
            if (result := s.attempt(s.choose(*_MOVES), x)) is not None:
                last = result
                break
    if s.chance(0.3):
        _fan_out(s, last if last.shape is not None else s.values[0])
    read, extra = set(_names_read(s.nodes)), s.choose(0, 0, 0.1, 0.3)
    return s.case([x for x in s.values if x == last or x.name not in read or s.chance(extra)])


cases = strategies.randoms(use_true_random=False).map(generate)
