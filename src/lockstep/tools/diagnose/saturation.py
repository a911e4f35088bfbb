"""Recognizes onnxruntime's 8-bit sums that saturate on x86 processors without VNNI."""

from __future__ import annotations

import functools

from lockstep.compiler.frontend.load import load_model
from lockstep.quantization.layers import is_quantized
from lockstep.tools.diagnose.examination import Examination
from lockstep.tools.engines import EXACT_SUMS

EXPLANATION = (
    "The cause is saturation: on x86 processors without VNNI, onnxruntime adds pairs of 8-bit "
    f"products in 16 bits. The entry {EXACT_SUMS}=1 cures the fault, and costs some speed."
)


def cure_for_saturation(examination: Examination) -> list[str] | None:
    """The lines that set the entry, if the nodes around the fault are then right.

    A quantizer among them may still round the other way.
    """
    pair, divergence = examination.pair, examination.verdict.divergence
    if pair.tested.is_lockstep or divergence is None or divergence.cause != "wrong":
        return None
    if not is_quantized(load_model(examination.case.source)):
        return None
    search, lines = examination.search, pair.tested.opening_lines(entries={EXACT_SUMS: "1"})
    piece = search.piece(divergence.window[0], divergence.window[-1] + 1)
    probe = search.examine(piece, functools.partial(pair.tested, lines=lines))
    if probe.failure or (probe.wrong and not search.rounding_explains(piece, probe.wrong)):
        return None
    return lines
