"""Tells the C library a model's inputs, outputs and metadata, for which it then answers itself."""

from __future__ import annotations

import ctypes
import dataclasses

from lockstep.native import interface as c
from lockstep.native.elements import number_of
from lockstep.program.signature import Metadata, Port, Signature, ValueType

_KINDS = {"tensor": c.TENSOR, "seq": c.SEQUENCE, "map": c.MAP, "optional": c.OPTIONAL}


def inputs_in_order(signature: Signature) -> list[Port]:
    """The inputs in the C API's order, where the initializers come last."""
    return sorted(signature.inputs, key=lambda port: port.has_default)


def describe_ports(host: c.Host, session: int, signature: Signature) -> None:
    inputs = [(c.INITIALIZER if x.has_default else c.INPUT, x) for x in inputs_in_order(signature)]
    for role, port in [*inputs, *((c.OUTPUT, x) for x in signature.outputs)]:
        host.call.add_port(session, role, c.encoded(port.name), _new_type(host, port.type))


def _new_type(host: c.Host, declared: ValueType) -> int:
    number = 0 if declared.dtype is None else number_of(declared.dtype)
    shape = declared.shape or ()
    sizes = c.array_of(ctypes.c_int64, [x if isinstance(x, int) else -1 for x in shape])
    names = c.array_of(
        ctypes.c_char_p, [c.encoded(x) if isinstance(x, str) else b"" for x in shape]
    )
    rank = -1 if declared.shape is None else len(shape)
    content = None if declared.element is None else _new_type(host, declared.element)
    return int(host.call.new_type(_KINDS[declared.kind], number, sizes, names, rank, content))


def describe_metadata(host: c.Host, settings: int, metadata: Metadata) -> None:
    fields = dataclasses.asdict(metadata)
    for key, text in fields.pop("custom_metadata_map").items():
        host.add_setting(settings, c.ENTRY, key, text)
    for name, value in fields.items():
        host.add_setting(settings, c.FIELD, name, value)
