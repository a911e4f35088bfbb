"""Categories and dictionaries. Strings are looked up by their handles, in generated code."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from lockstep.compiler.ir import expressions as ex
from lockstep.compiler.ir.expressions import Expr, Tensor
from lockstep.compiler.ir.sizes import Size
from lockstep.compiler.lowering.builder import Builder
from lockstep.compiler.lowering.registry import operator
from lockstep.compiler.ops.families.ml import DOMAIN
from lockstep.compiler.ops.families.ml.scores import either_list, feature_rows
from lockstep.compiler.ops.shared import views
from lockstep.compiler.ops.shared.attributes import require_choice, require_known
from lockstep.compiler.ops.shared.searching import look_up
from lockstep.dtypes import DType

_LIST_TYPES = {"string": DType.STRING, "int64": DType.INT64, "float": DType.FLOAT32}


def _positions(b: Builder, x: Tensor, keys: Tensor) -> Tensor:
    """Where each element last occurs in the constant `keys`, or their number if it does not."""
    if x.dtype is not keys.dtype:
        raise ex.TypeMismatch(f"its keys are of type {keys.dtype}")
    assert keys.data is not None
    data, count = keys.data.ravel(), keys.data.size
    order = np.argsort(data, kind="stable")
    is_nan = data[order] != data[order]
    positions = look_up(b, x, data[order[~is_nan]], order[~is_nan], count)
    if not is_nan.any():
        return positions
    of_nan = int(order[is_nan].max())
    return b.map(
        DType.INT64, x.shape, lambda *at: ex.select(ex.is_nan(x[at]), of_nan, positions[at])
    )


def _translate(b: Builder, x: Tensor, keys: Tensor, values: Tensor, default: Any) -> Tensor:
    b.require_equal(keys.size, values.size, "the numbers of keys and of values")
    positions, fallback = _positions(b, x, keys), b.constant(default, values.dtype)[()]
    values = views.reshape(b, values, [values.size])

    def body(*at: Size) -> Expr:
        found = positions[at] < keys.size
        return ex.select(found, ex.load(values, (ex.to_size(positions[at]),), found), fallback)

    return b.map(values.dtype, x.shape, body)


@operator("CategoryMapper", domain=DOMAIN)
def category_mapper(
    b: Builder,
    x: Tensor,
    *,
    cats_int64s: Sequence[int] = (),
    cats_strings: Sequence[str] = (),
    default_int64: int = -1,
    default_string: str = "_Unused",
) -> Tensor:
    integers, strings = b.constant(cats_int64s, DType.INT64), b.constant(cats_strings, DType.STRING)
    if x.dtype is DType.STRING:
        return _translate(b, x, strings, integers, default_int64)
    return _translate(b, x, integers, strings, default_string)


@operator("LabelEncoder", domain=DOMAIN)
def label_encoder_by_position(
    b: Builder, x: Tensor, *, classes_strings: Sequence[str] = (), **defaults: Any
) -> Tensor:
    require_known(b, defaults, "default_int64", "default_string")
    numbers = range(len(classes_strings))
    return category_mapper(b, x, cats_int64s=numbers, cats_strings=classes_strings, **defaults)


@operator("LabelEncoder", since=2, domain=DOMAIN)
def label_encoder(
    b: Builder,
    x: Tensor,
    *,
    default_float: float = -0.0,
    default_int64: int = -1,
    default_string: str = "_Unused",
    default_tensor: Any = None,
    **lists: Any,
) -> Tensor:
    keys, values = _typed_list(b, lists, "keys"), _typed_list(b, lists, "values")
    default: Any = default_float if values.dtype.is_float else default_int64
    default = default_string if values.dtype is DType.STRING else default
    if default_tensor is not None:
        b.require_equal(default_tensor.size, 1, "the size of default_tensor and 1")
        default = default_tensor.item()
    return _translate(b, x, keys, values, default)


def _typed_list(b: Builder, attributes: Mapping[str, Any], role: str) -> Tensor:
    forms = {f"{role}_{name}s": dtype for name, dtype in _LIST_TYPES.items()}
    given = [name for name in (*forms, f"{role}_tensor") if name in attributes]
    if len(given) != 1:
        raise b.invalid(f"it needs exactly one {role}_* attribute, but has {given}")
    return b.constant(attributes[given[0]], forms.get(given[0]))


@operator("OneHotEncoder", domain=DOMAIN)
def one_hot_encoder(
    b: Builder,
    x: Tensor,
    *,
    cats_int64s: Sequence[int] = (),
    cats_strings: Sequence[str] = (),
    zeros: int = 1,
) -> Tensor:
    categories = either_list(b, "categories", cats_int64s, cats_strings)
    x = x if x.dtype.is_handle else views.converted(b, x, DType.INT64)
    positions, count = _positions(b, x, categories), categories.size
    if not zeros:
        strays = b.reduce(
            "add",
            DType.INT64,
            (),
            x.shape,
            lambda _, at: ex.cast(positions[at] >= count, DType.INT64),
        )
        (unknown,) = b.sizes(strays)
        b.require(ex.equal(unknown, 0), "{} of its input values are in no category", unknown)

    def body(*at: Size) -> Expr:
        # Twice as many narrow numbers are compared at once.
        position, column = ex.cast(positions[at[:-1]], DType.INT32), ex.scalar(at[-1], DType.INT32)
        return ex.cast(ex.equal(position, column), DType.FLOAT32)

    return b.map(DType.FLOAT32, (*x.shape, count), body)


@operator("ZipMap", domain=DOMAIN)
def zip_map(
    b: Builder,
    scores: Tensor,
    *,
    classlabels_int64s: Sequence[int] = (),
    classlabels_strings: Sequence[str] = (),
) -> list[Tensor]:
    labels = either_list(b, "labels", classlabels_int64s, classlabels_strings)
    scores = feature_rows(b, scores)
    b.require_equal(scores.shape[1], labels.size, "the numbers of columns and of labels")
    keys = list(classlabels_strings or classlabels_int64s)
    return b.host("zip_map", [scores], [(DType.OBJECT, ())], keys=keys)


def _require_map(mapping: Tensor) -> None:
    if mapping.dtype is not DType.OBJECT:
        raise ex.TypeMismatch("its input must be a map")


@operator("DictVectorizer", domain=DOMAIN)
def dict_vectorizer(
    b: Builder,
    mapping: Tensor,
    *,
    int64_vocabulary: Sequence[int] = (),
    string_vocabulary: Sequence[str] = (),
) -> list[Tensor]:
    _require_map(mapping)
    width = either_list(b, "vocabulary", int64_vocabulary, string_vocabulary).size
    dtype = b.containers[mapping].dtype
    # A map whose type is not declared came from ZipMap.
    dtype = DType.FLOAT32 if dtype is DType.OBJECT else dtype
    keys, absent = list(string_vocabulary or int64_vocabulary), "" if dtype.is_handle else 0
    return b.host("map_values", [mapping], [(dtype, (1, width))], keys=keys, absent=absent)


@operator("CastMap", domain=DOMAIN)
def cast_map(
    b: Builder,
    mapping: Tensor,
    *,
    cast_to: str = "TO_FLOAT",
    map_form: str = "DENSE",
    max_map: int = 1,
) -> list[Tensor]:
    _require_map(mapping)
    require_choice(b, "cast_to", cast_to, [f"TO_{name.upper()}" for name in _LIST_TYPES])
    require_choice(b, "map_form", map_form, ("DENSE", "SPARSE"))
    kind, width = cast_to.removeprefix("TO_").lower(), max_map if map_form == "SPARSE" else None
    if width is not None and width < 1:
        raise b.invalid(f"max_map must be positive, but is {width}")
    return b.host("cast_map", [mapping], [(_LIST_TYPES[kind], (1, width))], kind=kind, width=width)
