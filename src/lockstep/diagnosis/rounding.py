"""Tells amplified rounding from a wrong result.

The trusted engine runs the same piece again with each value off by a few units in its last place.
If that moves its result about as far as the other engine is off, rounding explains the difference.
"""

from __future__ import annotations

from collections.abc import Sequence
from copy import deepcopy
from typing import Any

import numpy as np
from onnx import helper

from lockstep.diagnosis.network import Network, Piece
from lockstep.diagnosis.running import Execute, RunFailed, Values
from lockstep.diagnosis.tolerances import Difference, differences
from lockstep.dtypes import DType

# The largest relative change of a value. A sum of thousands of terms is off by about this much.
_NOISE = {DType.FLOAT64: 1e-14, DType.FLOAT32: 3e-6, DType.FLOAT16: 1e-3, DType.BFLOAT16: 8e-3}
_NOISE_OF_PRECISION = {"fp32": 0.0, "tf32": 1e-3, "fp16": 1e-3, "bf16": 8e-3}
_TRIALS = 6
_MARGIN = 4
# Given equal inputs, these have one right answer, at ties too.
_EXACT = {
    *("ArgMax", "ArgMin", "TopK", "Hardmax", "MaxPool", "Unique", "NonZero", "Resize", "Upsample"),
    *("Round", "Floor", "Ceil", "Sign", "Cast", "CastLike", "Mod", "Range"),
    *("Equal", "Less", "LessOrEqual", "Greater", "GreaterOrEqual"),
}


def is_rounding(
    network: Network,
    piece: Piece,
    wrong: Sequence[Difference],
    values: Values,
    trusted: Execute,
    precision: str,
) -> bool:
    """Whether rounding explains the outputs that are `wrong` against the trusted `values`."""
    expected = {name: values[name] for name in piece.outputs}
    unexplained = {x.name: x.error for x in wrong}
    for trial in range(_TRIALS):
        outputs = _disturbed(network, piece, values, precision, trial).run(trusted)
        if isinstance(outputs, RunFailed):
            continue
        for moved in differences(outputs, expected):
            if moved.name in unexplained and unexplained[moved.name] <= _MARGIN * moved.error:
                del unexplained[moved.name]
        if not unexplained:
            return True
    return False


def _amplitude(value: Any, precision: str) -> float:
    """The relative noise for a value. Whole numbers get none, as every engine has them exactly."""
    if not isinstance(value, np.ndarray) or (dtype := DType.of(value.dtype)) not in _NOISE:
        return 0.0
    if np.array_equal(value, np.rint(value)):
        return 0.0
    return max(_NOISE[dtype], _NOISE_OF_PRECISION[precision])


def _disturbed(network: Network, piece: Piece, values: Values, precision: str, trial: int) -> Piece:
    """The piece with noise in each value. Trials alternate in sign, to cross nearby thresholds."""
    seed, sign = trial // 2, (-1) ** trial
    steps = [network.steps[position] for position in piece.steps]
    varying = {name for step in steps if not step.is_constant for name in step.writes}
    model = deepcopy(piece.model)
    del model.graph.node[:], model.graph.value_info[:]
    for number, original in enumerate(piece.model.graph.node):
        model.graph.node.append(original)
        node = model.graph.node[-1]
        for slot, name in enumerate(original.output):
            if name in varying and (size := sign * _amplitude(values.get(name), precision)):
                node.output[slot] = exact = f"{name}/exact"
                noise = {"low": 1 - size, "high": 1 + size, "seed": float(_TRIALS * number + seed)}
                factor = helper.make_node("RandomUniformLike", [exact], [f"{name}/noise"])
                factor.attribute.extend(helper.make_attribute(*x) for x in noise.items())
                model.graph.node.append(factor)
                model.graph.node.append(helper.make_node("Mul", [exact, *factor.output], [name]))
    decisive = {name for step in steps if step.proto.op_type in _EXACT for name in step.reads}
    random, feed = np.random.default_rng(seed), dict(piece.feed)
    for name, value in piece.feed.items():
        if name not in decisive and (size := sign * _amplitude(value, precision)):
            feed[name] = np.asarray(value * (1 + size * random.uniform(-1, 1, value.shape)))
            feed[name] = feed[name].astype(value.dtype)
    return Piece(model, feed, piece.steps)
