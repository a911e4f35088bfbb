"""Converts the type names of `get_inputs` and `get_outputs`, such as `tensor(float)`."""

from __future__ import annotations

import importlib
from typing import Any

from lockstep.dtypes import DType
from lockstep.errors import InvalidArgument
from lockstep.program.signature import ValueType

_TYPES = {str(ValueType("tensor", x)): x for x in DType if x is not DType.OBJECT}


def _element_type(ort_type: str) -> DType:
    if ort_type not in _TYPES:
        raise InvalidArgument(f"{ort_type!r} is not a tensor type. Those are {list(_TYPES)}.")
    return _TYPES[ort_type]


class TypeHelper:
    @staticmethod
    def ort_type_to_numpy_type(ort_type: str) -> Any:
        return _element_type(ort_type).numpy.type

    @staticmethod
    def ort_type_to_onnx_type(ort_type: str) -> int:
        return int(_element_type(ort_type).value)

    @staticmethod
    def ort_type_to_torch_type(ort_type: str) -> Any:
        torch = importlib.import_module("torch")
        if (found := getattr(torch, _element_type(ort_type).label, None)) is None:
            raise InvalidArgument(f"PyTorch has no type for {ort_type}.")
        return found
