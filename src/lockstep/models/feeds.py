"""Checks a feed against the model's signature, and puts it into the form that variants take."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeAlias

import numpy as np

from lockstep.dtypes import Array, DType
from lockstep.errors import InvalidArgument
from lockstep.host import NoValue
from lockstep.host.objects import as_strings, holds_only_str
from lockstep.models.interchange import gpu_tensor_of
from lockstep.program.signature import Port, Signature, ValueType
from lockstep.runtime.cuda.copying import clone
from lockstep.runtime.tensors import GpuTensor, Tensor

# Whether an array holds nothing but `str`. A compiled model has native code for it.
TextCheck: TypeAlias = Callable[[Array], bool]


class Wrapped:
    """A value that a feed may hold in place of its `content`, as `OrtValue` is."""

    content: Any


def arrange_feed(
    signature: Signature, feed: Mapping[str, Any], are_texts: TextCheck = holds_only_str
) -> list[Any]:
    """One entry for each input, in order. Strings are arrays of `str`.

    Other arrays come out dense, aligned and in native order.
    """
    if type(feed) is not dict and not isinstance(feed, Mapping):
        raise InvalidArgument(
            f"The feed must be a dict from input names to values, not a {type(feed).__name__}."
        )
    values, used = [], 0
    for port in signature.inputs:
        if port.name in feed:
            values.append(accept(port.name, port.type, feed[port.name], are_texts))
            used += 1
        elif not port.is_required:
            values.append(None if port.has_default else NoValue)
        else:
            raise _wrong_names(signature.inputs, feed)
    if used < len(feed):
        raise _wrong_names(signature.inputs, feed)
    return values


def host_feed(feed: Mapping[str, Any]) -> Mapping[str, Any]:
    """The feed without `OrtValue`s, and with copies of the tensors that are on a GPU."""
    if not isinstance(feed, Mapping):
        return feed
    return {name: _on_host(_unwrapped(name, value)) for name, value in feed.items()}


def _unwrapped(name: str, value: Any) -> Any:
    value = value.content if isinstance(value, Wrapped) else value
    return gpu_tensor_of(value, f"Input {name!r}") or value


def _wrong_names(ports: tuple[Port, ...], feed: Mapping[str, Any]) -> InvalidArgument:
    needed = [x.name for x in ports if x.is_required]
    missing = [name for name in needed if name not in feed]
    unknown = [name for name in feed if name not in {port.name for port in ports}]
    faults = [f"lacks {missing}"] * bool(missing) + [f"has the unknown {unknown}"] * bool(unknown)
    return InvalidArgument(f"The feed {' and '.join(faults)}. The model's inputs are {needed}.")


def accept(
    name: str, expected: ValueType, value: Any, are_texts: TextCheck = holds_only_str
) -> Any:
    """One input's value. A tensor on a GPU stays there, unless it is in a container."""
    if expected.kind == "tensor":
        if type(value) is not np.ndarray:
            value = _as_tensor(name, expected, value)
        elif not (value.dtype is expected.plain_numpy and value.flags.carray):
            is_text = expected.dtype is DType.STRING and value.dtype == object and are_texts(value)
            value = value if is_text else _as_array(name, expected, value)
        # onnxruntime does not check what is declared as a scalar, and programs feed it one element.
        if declared := expected.shape:
            if len(shape := value.shape) != len(declared):
                raise _wrong_shape(name, declared, shape)
            for axis, extent in expected.fixed_extents:
                if shape[axis] != extent:
                    raise _wrong_shape(name, declared, shape)
        return value
    value = value.content if isinstance(value, Wrapped) else value
    assert expected.element is not None
    if expected.kind == "optional":
        is_empty = value is None or value is NoValue
        return NoValue if is_empty else _on_host(accept(name, expected.element, value))
    if expected.kind == "seq" and isinstance(value, list | tuple):
        element = expected.element
        if element.kind == "tensor":
            return [_on_host(_as_tensor(name, element, item)) for item in value]
        return [accept(name, element, item) for item in value]
    if expected.kind == "map" and isinstance(value, Mapping):
        return dict(value)
    raise InvalidArgument(f"Input {name!r} must be a {expected}, but is a {type(value).__name__}.")


def _on_host(value: Any) -> Any:
    return clone(value, None) if isinstance(value, GpuTensor) else value


def _as_tensor(name: str, expected: ValueType, value: Any) -> Tensor:
    tensor = value if type(value) is np.ndarray else _unwrapped(name, value)
    if not isinstance(tensor, GpuTensor):
        return _as_array(name, expected, tensor)
    if tensor.dtype is not expected.dtype:
        raise InvalidArgument(
            f"Input {name!r} must have the type {expected.dtype}, but has {tensor.dtype}. "
            "Convert it on the GPU first."
        )
    return tensor


def _as_array(name: str, expected: ValueType, value: Any) -> Array:
    if expected.dtype is DType.STRING:
        if holds_only_str(texts := np.asarray(value, object)):
            return texts
        if not all(issubclass(kind, (str, bytes)) for kind in set(map(type, texts.flat))):
            raise InvalidArgument(f"Input {name!r} must hold strings only.")
        return as_strings(texts)
    dtype = expected.stored.numpy
    if isinstance(value, np.ndarray | np.generic):
        if value.dtype == dtype and value.flags.c_contiguous and value.flags.aligned:
            return np.asarray(value)
        if value.dtype.newbyteorder("=") != dtype:
            raise InvalidArgument(
                f"Input {name!r} must have the type {dtype}, but has {value.dtype}. "
                f"Convert it with `.astype('{dtype}')`."
            )
        return np.array(value, dtype, order="C")
    try:
        given = np.asarray(value)
        array = np.array(value, dtype, order="C")
        if given.dtype.kind in "biuf" and (
            expected.stored.is_float or np.array_equal(given, array)
        ):
            return array
    except (TypeError, ValueError, OverflowError):
        pass
    raise InvalidArgument(
        f"Input {name!r} must be an array of {dtype}, and the given {type(value).__name__} "
        "cannot become one without a loss."
    )


def _wrong_shape(name: str, declared: Sequence[object], shape: Sequence[int]) -> InvalidArgument:
    return InvalidArgument(
        f"Input {name!r} must have the shape {list(declared)}, but has {list(shape)}."
    )
