"""RNN, GRU and LSTM. The products with the input are taken once, ahead of a native loop."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from lockstep.compiler.ir import expressions as ex
from lockstep.compiler.ir.expressions import Expr, Tensor
from lockstep.compiler.ir.sizes import Size
from lockstep.compiler.lowering.builder import Builder
from lockstep.compiler.lowering.looping import Step, loop, step_slice
from lockstep.compiler.lowering.registry import operator
from lockstep.compiler.ops.shared import activations as act
from lockstep.compiler.ops.shared import views
from lockstep.compiler.ops.shared.attributes import require_choice, require_known
from lockstep.compiler.ops.shared.products import matrix_product
from lockstep.compiler.ops.shared.requirements import require_shape
from lockstep.dtypes import DType

Activation = Callable[[Expr], Expr]

_STANDARD = (
    *("Relu", "LeakyRelu", "ThresholdedRelu", "Elu"),
    *("Tanh", "Sigmoid", "HardSigmoid", "Softsign", "Softplus"),
)
# Their parameters, if they have any, are alpha and then beta.
_ACTIVATIONS: dict[str, Callable[..., Expr]] = {
    **{name.lower(): act.BY_OPERATOR[name] for name in _STANDARD},
    "affine": lambda x, alpha=1.0, beta=0.0: x * alpha + beta,
    "scaledtanh": lambda x, alpha=1.0, beta=1.0: act.tanh(x * beta) * alpha,
}
_RUNS_BACKWARDS = {"forward": [False], "reverse": [True], "bidirectional": [False, True]}


@dataclass(frozen=True)
class _Moment:
    """What a cell computes with, at one time step of one direction."""

    b: Builder
    direction: int
    time: Size
    hidden: Size
    projected: Tensor
    recurrence: Tensor
    bias: Tensor | None
    activations: Sequence[Activation]
    clip: float | None

    def recur(self, state: Tensor, first_gate: int, gates: int) -> Tensor:
        """The state times the recurrent weights of some gates."""
        start, width = first_gate * self.hidden, gates * self.hidden
        weights = self.b.map(
            state.dtype,
            (self.hidden, width),
            lambda row, column: self.recurrence[self.direction, start + column, row],
        )
        return matrix_product(self.b, state, weights)

    def from_input(self, gate: int, entry: Size, unit: Size) -> Expr:
        return self.projected[self.time, entry, gate * self.hidden + unit]

    def state_bias(self, gate: int, unit: Size) -> Expr:
        if self.bias is None:
            return ex.const(0, self.projected.dtype)
        return self.bias[self.direction, self.recurrence.shape[1] + gate * self.hidden + unit]

    def total(self, products: Tensor, gate: int, entry: Size, unit: Size) -> Expr:
        """What goes into a gate, given the recurrent products from gate 0 on."""
        return self.from_input(gate, entry, unit) + products[entry, gate * self.hidden + unit]

    def activate(self, which: int, value: Expr) -> Expr:
        if self.clip is not None:
            value = act.clip(value, -self.clip, self.clip)
        return self.activations[which](value)

    def like(self, state: Tensor, element: Callable[[Size, Size], Expr]) -> Tensor:
        return self.b.map(state.dtype, state.shape, element)


@dataclass(frozen=True)
class _Cell:
    """The recurrence of an RNN, a GRU or an LSTM.

    `advance` gives the next states. The first `biased_gates` add both biases ahead of it.
    """

    gates: int
    biased_gates: int
    activations: Sequence[str]
    advance: Callable[[_Moment, list[Tensor]], list[Tensor]]


def _advance_simple(now: _Moment, states: list[Tensor]) -> list[Tensor]:
    products = now.recur(states[0], 0, 1)
    return [now.like(states[0], lambda *at: now.activate(0, now.total(products, 0, *at)))]


def _advance_gru(now: _Moment, states: list[Tensor], *, reset_last: bool) -> list[Tensor]:
    (state,) = states
    products = now.recur(state, 0, 3 if reset_last else 2)

    def gate(number: int, *at: Size) -> Expr:
        return now.activate(0, now.total(products, number, *at))

    def reset_products(entry: Size, unit: Size) -> Expr:
        product = products[entry, 2 * now.hidden + unit]
        return gate(1, entry, unit) * (product + now.state_bias(2, unit))

    if reset_last:
        recalled = now.like(state, reset_products)
    else:
        recalled = now.recur(now.like(state, lambda *at: gate(1, *at) * state[at]), 2, 1)

    def blend(*at: Size) -> Expr:
        candidate = now.activate(1, now.from_input(2, *at) + recalled[at])
        return (1 - gate(0, *at)) * candidate + gate(0, *at) * state[at]

    return [now.like(state, blend)]


def _advance_lstm(
    now: _Moment, states: list[Tensor], *, peepholes: Tensor | None, coupled: bool
) -> list[Tensor]:
    """One step of an LSTM, whose gates are stored in the order input, output, forget, cell."""
    state, memory = states
    products = now.recur(state, 0, 4)

    def gate(number: int, watched: Tensor, entry: Size, unit: Size) -> Expr:
        total = now.total(products, number, entry, unit)
        if peepholes is not None:
            total += peepholes[now.direction, number * now.hidden + unit] * watched[entry, unit]
        return now.activate(0, total)

    def remember(*at: Size) -> Expr:
        admitted = gate(0, memory, *at)
        kept = 1 - admitted if coupled else gate(2, memory, *at)
        return kept * memory[at] + admitted * now.activate(1, now.total(products, 3, *at))

    updated = now.like(memory, remember)
    squash = now.activations[2]
    return [now.like(state, lambda *at: gate(1, updated, *at) * squash(updated[at])), updated]


@operator("RNN")
def rnn(b: Builder, x: Tensor, w: Tensor, r: Tensor, *others: Tensor | None, **options: Any) -> Any:
    bias, lengths, state = _padded(b, others, 3)
    cell = _Cell(gates=1, biased_gates=1, activations=["Tanh"], advance=_advance_simple)
    return _Layer(b, cell, x, w, r, bias, lengths, **options).run([state])


@operator("GRU")
def gru(
    b: Builder,
    x: Tensor,
    w: Tensor,
    r: Tensor,
    *others: Tensor | None,
    linear_before_reset: int = 0,
    **options: Any,
) -> list[Tensor]:
    bias, lengths, state = _padded(b, others, 3)
    advance = functools.partial(_advance_gru, reset_last=bool(linear_before_reset))
    biased = 2 if linear_before_reset else 3
    cell = _Cell(gates=3, biased_gates=biased, activations=["Sigmoid", "Tanh"], advance=advance)
    return _Layer(b, cell, x, w, r, bias, lengths, **options).run([state])


@operator("LSTM")
def lstm(
    b: Builder,
    x: Tensor,
    w: Tensor,
    r: Tensor,
    *others: Tensor | None,
    input_forget: int = 0,
    **options: Any,
) -> list[Tensor]:
    bias, lengths, state, memory, peepholes = _padded(b, others, 5)
    advance = functools.partial(_advance_lstm, peepholes=peepholes, coupled=bool(input_forget))
    cell = _Cell(gates=4, biased_gates=4, activations=["Sigmoid", "Tanh", "Tanh"], advance=advance)
    layer = _Layer(b, cell, x, w, r, bias, lengths, **options)
    require_shape(b, peepholes, (layer.directions, 3 * layer.hidden), "P")
    return layer.run([state, memory])


def _padded(b: Builder, inputs: Sequence[Tensor | None], count: int) -> list[Tensor | None]:
    if len(inputs) > count:
        raise b.invalid(f"it has {len(inputs) + 3} inputs, but takes at most {count + 3}")
    return [*inputs, *[None] * (count - len(inputs))]


def _bind_activations(
    b: Builder, names: Sequence[str], alphas: Sequence[float], betas: Sequence[float]
) -> list[Activation]:
    """The named activations. The alphas and betas go, in order, to those that take one."""
    supplies = iter(alphas), iter(betas)

    def bind(name: str) -> Activation:
        if name.lower() not in _ACTIVATIONS:
            raise b.invalid(f"there is no activation {name!r}")
        function = _ACTIVATIONS[name.lower()]
        parameters = list(map(next, supplies, function.__defaults__ or ()))
        return lambda x: function(x, *parameters)

    return list(map(bind, names))


class _Layer:
    """A recurrent layer. Its states stay in the computed type, so that errors do not pile up."""

    def __init__(
        self,
        b: Builder,
        cell: _Cell,
        x: Tensor,
        weights: Tensor,
        recurrence: Tensor,
        bias: Tensor | None,
        lengths: Tensor | None,
        *,
        hidden_size: int | None = None,
        direction: str = "forward",
        layout: int = 0,
        clip: float | None = None,
        activations: Sequence[str] = (),
        activation_alpha: Sequence[float] = (),
        activation_beta: Sequence[float] = (),
        output_sequence: int = 0,
        **unknown: Any,
    ) -> None:
        require_known(b, unknown)
        require_choice(b, "direction", direction, _RUNS_BACKWARDS)
        if (x.rank, recurrence.rank) != (3, 3):
            raise ex.TypeMismatch("X and R must have rank 3")
        self._b, self._cell, self._clip, self._batch_first = b, cell, clip, bool(layout)
        self._x, self._backwards = self._time_first(x), _RUNS_BACKWARDS[direction]
        self._weights, self._recurrence, self._bias = weights, recurrence, bias
        self.directions, self.hidden = len(self._backwards), hidden_size or recurrence.shape[2]
        self._steps, self._batch, features = self._x.shape
        width = cell.gates * self.hidden
        require_shape(b, weights, (self.directions, width, features), "W")
        require_shape(b, recurrence, (self.directions, width, self.hidden), "R")
        require_shape(b, bias, (self.directions, 2 * width), "B")
        require_shape(b, lengths, (self._batch,), "sequence_lens")
        self._lengths = lengths and self._checked_lengths(lengths)
        names = activations or list(cell.activations) * self.directions
        if len(names) < (needed := len(cell.activations) * self.directions):
            raise b.invalid(f"it needs {needed} activations, but has {len(names)}")
        self._activations = _bind_activations(b, names, activation_alpha, activation_beta)

    def run(self, initial: Sequence[Tensor | None]) -> list[Any]:
        """All hidden states, then the last value of each state."""
        b = self._b
        outer = (self.directions, self._batch)
        for state in initial:
            shape = (*(outer[::-1] if self._batch_first else outer), self.hidden)
            require_shape(b, state, shape, "an initial state")
        initial = [state and self._time_first(state) for state in initial]
        passes = [self._pass(direction, initial) for direction in range(self.directions)]
        history, *last = zip(*passes, strict=True)
        results = [self._time_first(views.concatenate(b, pieces, 0)) for pieces in last]
        if not b.wants(0):
            return [None, *results]
        outputs = views.concatenate(b, history, 1)
        return [
            views.transpose(b, outputs, (2, 0, 1, 3)) if self._batch_first else outputs,
            *results,
        ]

    def _time_first(self, x: Tensor) -> Tensor:
        """Converts between the two layouts, either way."""
        return views.transpose(self._b, x, (1, 0, 2)) if self._batch_first else x

    def _checked_lengths(self, lengths: Tensor) -> Tensor:
        def checked(entry: Size) -> Size:
            return self._b.checked_position(lengths[entry], self._steps + 1, "the sequence length")

        return self._b.map(DType.INT64, [self._batch], checked)

    def _project(self, direction: int) -> Tensor:
        b, wide = self._b, self._x.dtype.computed
        weights = views.swap_last_axes(b, step_slice(b, self._weights, 0, direction))
        products = matrix_product(b, self._x, weights, wide)
        if (bias := self._bias) is None:
            return products
        width, both = products.shape[2], self._cell.biased_gates * self.hidden

        def summed(i: Size) -> Expr:
            return bias[direction, i] + ex.load(bias, (direction, width + i), ex.less(i, both))

        biases = b.map(wide, [width], summed)
        return b.map(wide, products.shape, lambda *at: products[at] + biases[at[2]])

    def _pass(self, direction: int, initial: Sequence[Tensor | None]) -> list[Any]:
        """The history and the last states of one direction, each with an axis for directions."""
        b, projected = self._b, self._project(direction)
        count = len(self._cell.activations)
        activations = self._activations[direction * count :][:count]

        def time_of(iteration: Size) -> Size:
            return self._steps - 1 - iteration if self._backwards[direction] else iteration

        def first(given: Tensor | None) -> Tensor:
            shape = self._batch, self.hidden
            return b.map(projected.dtype, shape, lambda *at: given[direction, *at] if given else 0)

        def step(iteration: Size, states: list[Tensor]) -> Step:
            time = time_of(iteration)
            now = _Moment(
                b=b,
                direction=direction,
                time=time,
                hidden=self.hidden,
                projected=projected,
                recurrence=self._recurrence,
                bias=self._bias,
                activations=activations,
                clip=self._clip,
            )
            pairs = zip(self._cell.advance(now, states), states, strict=True)
            states = [self._held_when_ended(time, new, old) for new, old in pairs]
            return Step(states, states[:1] if b.wants(0) else [])

        last, stacks = loop(b, self._steps, list(map(first, initial)), step)

        def history(time: Size, _: Size, entry: Size, unit: Size) -> Expr:
            return ex.load(stacks[0], (time_of(time), entry, unit), self._is_running(time, entry))

        def final(state: Tensor) -> Tensor:
            # As in onnxruntime, an empty sequence ends in zeros, whatever it started from.
            shape = 1, self._batch, self.hidden
            return b.map(
                self._x.dtype, shape, lambda _, *at: ex.load(state, at, self._is_running(0, at[0]))
            )

        shape = self._steps, 1, self._batch, self.hidden
        return [b.map(self._x.dtype, shape, history) if stacks else None, *map(final, last)]

    def _is_running(self, time: Size, entry: Size) -> Expr:
        return ex.less(time, self._lengths[entry] if self._lengths else self._steps)

    def _held_when_ended(self, time: Size, new: Tensor, old: Tensor) -> Tensor:
        if self._lengths is None:
            return new

        def element(*at: Size) -> Expr:
            return ex.select(self._is_running(time, at[0]), new[at], old[at])

        return self._b.map(new.dtype, new.shape, element)
