"""Branches, loops and sequences."""

from benchmarks.operators.case import several
from benchmarks.operators.operands import filled, normal, weights

_BRANCH = """If(positive) <
    then_branch = yes () => (float[?, ?] raised) { raised = Add(state, x) },
    else_branch = no () => (float[?, ?] lowered) { lowered = Sub(state, x) }>"""
_TEST = "total = ReduceSum<keepdims = 0>(state) positive = Greater(total, zero)"
_STEP = "product = MatMul(state, w) sum = Add(product, x) next = Tanh(sum)"
_COUNT = """positive = Greater(state, zero) places = NonZero(positive) count = Size(places)
    number = Cast<to = 1>(count) next = Div(x, number)"""
_APPEND = """empty = SequenceEmpty()
    rows = Loop(trips, "", empty) <body = body (int64 i, bool go, seq(float[?]) before)
        => (bool again, seq(float[?]) after) {
        again = Identity(go) row = Gather(x, i) after = SequenceInsert(before, row) }>
    y = ConcatFromSequence<axis = 0, new_axis = 1>(rows)"""
_SCAN = """last, y = Scan(start, x) <num_scan_inputs = 1,
    body = body (float[?] state, float[?] row) => (float[?] next, float[?] out) {
        product = MatMul(state, w) sum = Add(product, row)
        next = Tanh(sum) out = Identity(next) }>"""
_MAP = """rows = SplitToSequence(x)
    mapped = SequenceMap(rows) <body = body (float[?, ?] row) => (float[?, ?] out) {
        out = Relu(row) }>
    y = ConcatFromSequence<axis = 0>(mapped)"""
_EDIT = """three = SequenceConstruct(x, x, x) two = SequenceErase(three)
    y_length = SequenceLength(two) y = SequenceAt(two, position)"""


def _loop(body):
    return f"""y = Loop(trips, "", x) <body = body (int64 i, bool go, float[?, ?] state)
        => (bool again, float[?, ?] next) {{ again = Identity(go) {body} }}>"""


def cases():
    for rows, width in ((16, 64), (200, 256)):
        x, trips, w = normal(rows, width), filled(value=rows), weights(width, width)
        yield several("If", f"{_TEST} y = {_BRANCH}", state=x, x=x, zero=0.0)
        yield several("Loop", _loop(_STEP), "a product", x=x, trips=trips, w=w)
        branching = _loop(f"{_TEST} next = {_BRANCH}")
        yield several("Loop", branching, "an If", x=x, trips=trips, zero=0.0)
        yield several("Loop", _loop(_COUNT), "a NonZero", x=x, trips=trips, zero=0.0)
        yield several("Loop", _APPEND, "a sequence", x=x, trips=trips)
        yield several("Scan", _SCAN, x=x, start=weights(width), w=w)
        yield several("SequenceMap", _MAP, x=x)
        yield several("SequenceAt", _EDIT, x=x, position=filled(value=1))
