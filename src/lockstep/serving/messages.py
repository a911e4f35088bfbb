"""Makes protobuf's message classes from a table, as generated code would pin protobuf."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

from google.protobuf import descriptor_pb2, descriptor_pool, message_factory

_Field = descriptor_pb2.FieldDescriptorProto


def message_classes(table: Mapping[str, Sequence[str]]) -> dict[str, Any]:
    """The classes by name. Fields count from 1, and each is `TYPE NAME` or `TYPE[] NAME`."""
    file = descriptor_pb2.FileDescriptorProto(name="table.proto", syntax="proto3")
    for name, fields in table.items():
        message = file.message_type.add(name=name)
        for number, text in enumerate(fields, 1):
            declared, field_name = text.split()
            kind = declared.removesuffix("[]")
            label = _Field.LABEL_OPTIONAL if kind == declared else _Field.LABEL_REPEATED
            field = message.field.add(name=field_name, number=number, label=label)
            if kind in table:
                field.type, field.type_name = _Field.TYPE_MESSAGE, f".{kind}"
            else:
                field.type = _Field.Type.Value(f"TYPE_{kind.upper()}")
    # A pool of its own, as a client in this process may have registered the same names.
    pool = descriptor_pool.DescriptorPool()
    pool.Add(file)
    return {x: message_factory.GetMessageClass(pool.FindMessageTypeByName(x)) for x in table}
