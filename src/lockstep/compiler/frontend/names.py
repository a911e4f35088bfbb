"""Names from a model, which may hold any bytes."""


def text_of(field: str | bytes) -> str:
    """Protobuf gives bytes for text that is not UTF-8. Different bytes stay different names."""
    return field if isinstance(field, str) else field.decode(errors="surrogateescape")


def printable(name: str | bytes) -> str:
    """A name from a model, quoted, with nothing in it that a terminal would act on."""
    return repr(text_of(name))
