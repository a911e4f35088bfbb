"""Names from a model, which may hold any bytes."""


def text_of(field: str | bytes) -> str:
    """A field as text. Protobuf gives bytes for invalid UTF-8, and distinct ones stay so."""
    return field if isinstance(field, str) else field.decode(errors="surrogateescape")


def printable(name: str | bytes) -> str:
    """A name from a model, quoted, with nothing in it that a terminal would act on."""
    return repr(text_of(name))
