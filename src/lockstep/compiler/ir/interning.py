"""Hash-consing: structurally equal nodes are one object, so equality is identity."""

from __future__ import annotations

import functools
import threading
import weakref
import zlib
from collections.abc import Hashable
from typing import Any

_table: weakref.WeakValueDictionary[Hashable, Any] = weakref.WeakValueDictionary()
_table_lock = threading.Lock()


class _Interning(type):
    def __call__(cls, *fields: Hashable) -> Any:
        key = (cls, *fields)
        node = _table.get(key)
        if node is None:
            node = super().__call__(*fields)
            node.digest = hash(tuple(map(digest_of, (cls.__name__, *fields))))
            with _table_lock:
                node = _table.setdefault(key, node)
        return node


class Interned(metaclass=_Interning):
    """An immutable node, built from positional fields.

    `digest` is the same in every process. It orders nodes, which keeps generated code repeatable.
    """

    digest: int


def digest_of(field: Any) -> int:
    if isinstance(field, int):
        # Python gives -1 and -2 one hash, and nodes with equal digests would have no order.
        return field - (field < 0)
    if isinstance(field, tuple):
        return hash(tuple([_of_term(x) if type(x) is tuple else digest_of(x) for x in field]))
    digest: int | None = getattr(field, "digest", None)
    return _digest_of_text(field) if digest is None else digest


@functools.lru_cache(maxsize=4096, typed=True)
def _digest_of_text(field: Hashable) -> int:
    return zlib.crc32(str(field).encode(errors="replace"))


# Long polynomials have most of their terms in common.
_of_term = functools.lru_cache(maxsize=4096)(digest_of)


def by_digest(node: Interned) -> int:
    return node.digest
