"""Operators on text."""

from __future__ import annotations

from collections.abc import Sequence

from lockstep.compiler.ir import expressions as ex
from lockstep.compiler.ir.expressions import Tensor
from lockstep.compiler.lowering.builder import Builder
from lockstep.compiler.lowering.registry import operator
from lockstep.compiler.ops.shared.attributes import require_choice
from lockstep.compiler.ops.shared.broadcasting import broadcast_shapes, stretch
from lockstep.dtypes import DType
from lockstep.host.functions.patterns import compile_pattern


def _require_text(*tensors: Tensor) -> None:
    if any(x.dtype is not DType.STRING for x in tensors):
        raise ex.TypeMismatch("it takes strings")


@operator("StringConcat")
def string_concat(b: Builder, left: Tensor, right: Tensor) -> list[Tensor]:
    _require_text(left, right)
    shape = broadcast_shapes(b, left.shape, right.shape)
    operands = [stretch(b, x, shape) for x in (left, right)]
    return b.host("string_concat", operands, [(DType.STRING, shape)])


@operator("StringSplit")
def string_split(b: Builder, x: Tensor, *, delimiter: str = "", maxsplit: int = -1) -> list[Tensor]:
    _require_text(x)
    results = [(DType.STRING, (*x.shape, None)), (DType.INT64, x.shape)]
    return b.host("string_split", [x], results, delimiter=delimiter, most=maxsplit)


@operator("StringNormalizer")
def string_normalizer(
    b: Builder,
    x: Tensor,
    *,
    case_change_action: str = "NONE",
    is_case_sensitive: int = 0,
    locale: str = "",
    stopwords: Sequence[str] = (),
) -> list[Tensor]:
    """Cases are Unicode's, whatever the locale, so that every machine gives the same answer."""
    _require_text(x)
    require_choice(b, "case_change_action", case_change_action, ("NONE", "LOWER", "UPPER"))
    is_row = ex.equal(x.shape[0], 1) if x.rank == 2 else ex.equal(x.rank, 1)
    b.require(is_row, "its input must have the shape [C] or [1, C], but has {}", x.shape)
    return b.host(
        "normalize_strings",
        [x],
        [(DType.STRING, (*x.shape[:-1], None))],
        stopwords=list(stopwords),
        exact=bool(is_case_sensitive),
        case=case_change_action,
    )


def _require_patterns(b: Builder, *patterns: str) -> None:
    try:
        for pattern in patterns:
            compile_pattern(pattern)
    except ValueError as error:
        raise b.invalid(str(error)) from None


@operator("RegexFullMatch")
def regex_full_match(b: Builder, x: Tensor, *, pattern: str = "") -> list[Tensor]:
    _require_text(x)
    _require_patterns(b, pattern)
    return b.host("full_match", [x], [(DType.BOOL, x.shape)], pattern=pattern)


@operator("Tokenizer", domain="com.microsoft")
def tokenizer(
    b: Builder,
    x: Tensor,
    *,
    mark: int,
    mincharnum: int,
    pad_value: str,
    separators: Sequence[str] = (),
    tokenexp: str = "",
) -> list[Tensor]:
    """An input without strings gives an output without an axis for tokens, as specified."""
    _require_text(x)
    if x.rank not in (1, 2):
        raise b.invalid(f"its input must have rank 1 or 2, but has the shape {list(x.shape)}")
    if not (separators or tokenexp) or mincharnum < 1:
        raise b.invalid("it needs separators or tokenexp, and a mincharnum of at least 1")
    tokenexp = "" if separators else tokenexp
    if list(separators) == [""] or tokenexp == ".":
        if mincharnum > 1:
            raise b.invalid(f"its tokens are single characters, but mincharnum is {mincharnum}")
        separators, tokenexp = (), ""
    _require_patterns(b, tokenexp, *separators)
    if not b.guard(ex.less(0, x.size)):
        return [b.map(x.dtype, (*x.shape[:-1], 0), lambda *at: 0)]
    return b.host(
        "tokenize",
        [x],
        [(DType.STRING, (*x.shape, None))],
        pattern=tokenexp,
        separators=list(separators),
        shortest=mincharnum,
        marks=bool(mark),
        pad=pad_value,
    )
