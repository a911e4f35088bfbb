"""`trt_int8_enable`: quantizes a model as it is loaded, by the scales of a calibration table."""

from __future__ import annotations

import logging
from collections.abc import Mapping
from pathlib import Path

from lockstep.compiler.frontend.load import load_model
from lockstep.errors import InvalidArgument
from lockstep.models.loading import take_over
from lockstep.quantization.layers import is_quantized
from lockstep.quantization.tables import quantize_by_table
from lockstep.store.source import Source

_TABLE = "trt_int8_calibration_table_name"

_log = logging.getLogger("lockstep")


def in_int8(source: Source, settings: Mapping[str, str]) -> Source:
    """The model quantized by the table that `TensorrtExecutionProvider`'s `settings` name."""
    model, name = take_over(source) or load_model(source), settings.get(_TABLE)
    if is_quantized(model):
        if name:
            _log.warning("The model has scales of its own, so %s is not read.", _TABLE)
        return source
    if not name:
        raise InvalidArgument(
            "trt_int8_enable needs scales, and the model has no QuantizeLinear nodes. Write such a "
            "model with `lockstep quantize MODEL --inputs FEEDS --output FILE`, name a calibration "
            f"table in {_TABLE}, or leave the option out."
        )
    result = quantize_by_table(model, Path(settings["trt_engine_cache_path"], name), "int8")
    if result.unlisted:
        _log.warning("%s", result.warning)
    narrow = result.graph.source()
    narrow.is_secret = source.is_secret or result.graph.is_large
    return narrow
