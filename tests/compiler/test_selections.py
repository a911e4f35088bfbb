"""The rewrites for detectors: a slice limits a suppression, and counts are read back together."""

import numpy as np
import pytest
from support.compiling import compile_for, kinds
from support.engines import assert_matches_onnxruntime, open_model
from support.models import parse, random

from lockstep.compiler.ir import primitives as prim
from lockstep.compiler.ir import sizes
from lockstep.errors import InvalidArgument

NUMBERS = {"zero": [0], "one": [1], "two": [2], "three": [3], "five": [5], "last": [-1]}
NUMBERS |= {"far": [1000], "back": [-3], "column": np.array(2), "overlap": np.float32([0.3])}
SUPPRESSION = "rows = NonMaxSuppression(boxes, scores, far, overlap)"
KEEP = SUPPRESSION + " keep = Gather<axis = 1>(rows, column)"
IN_A_BRANCH = f"""count = Size(scores) is_any = Cast<to = 9>(count)
    kept = If(is_any) <
        then_branch = some () => (int64[K] keep) {{ {KEEP} }},
        else_branch = none () => (int64[0] nothing) {{ nothing = Slice(one, zero, zero) }}
    >"""

# What follows a suppression, and the most boxes that it has to keep of a class.
USES = {
    "rows": (SUPPRESSION + " y = Slice(rows, zero, five)", 5),
    "a column": (KEEP + " y = Slice(keep, zero, three)", 3),
    # Intervals bound the start and the length of a slice apart, by 2 and 5.
    "a later part": (KEEP + " y = Slice(keep, two, five)", 7),
    "none": (KEEP + " y = Slice(keep, zero, zero)", 1),
    "gathered first": (
        KEEP + " b = Gather<axis = 1>(boxes, keep) t = Transpose<perm = [1, 0, 2]>(b)"
        " s = Slice(t, zero, five) y = Cast<to = 7>(s)",
        1000,
    ),
    "looked up first": (
        KEEP + " t = Transpose<perm = [1, 0, 2]>(boxes) b = Gather(t, keep)"
        " s = Slice(b, zero, five) y = Cast<to = 7>(s)",
        5,
    ),
    "two slices": (
        KEEP
        + " a = Slice(keep, zero, three) b = Slice(keep, zero, five) y = Concat<axis = 0>(a, b)",
        5,
    ),
    "a branch": (IN_A_BRANCH + " y = Slice(kept, zero, five)", 5),
    "all of a branch": (IN_A_BRANCH + " y = Identity(kept)", 1000),
    "all": (KEEP + " y = Neg(keep)", 1000),
    "the last": (KEEP + " y = Slice(keep, back, far)", 1000),
    "backwards": (KEEP + " r = Slice(keep, last, back, zero, last) y = Slice(r, zero, one)", 1000),
    "the count too": (
        KEEP + " a = Slice(keep, zero, three) n = Shape(keep) y = Concat<axis = 0>(a, n)",
        1000,
    ),
    "a sum too": (KEEP + " a = Slice(keep, zero, three) s = ReduceSum(keep) y = Add(a, s)", 1000),
    "sorted first": (KEEP + " n = Shape(keep) s, o = TopK(keep, n) y = Slice(s, zero, two)", 1000),
    "joined first": (KEEP + " c = Concat<axis = 0>(keep, keep) y = Slice(c, zero, five)", 1000),
    "in a later branch": (
        KEEP
        + """ a = Slice(keep, zero, three) n = Size(boxes) is_any = Cast<to = 9>(n)
        y = If(is_any) <
            then_branch = some () => (int64[K] b) { b = Identity(keep) },
            else_branch = none () => (int64[K] c) { c = Identity(a) }
        >""",
        1000,
    ),
}


def detector(nodes):
    inputs = "float[I, N, 4] boxes, float[I, C, N] scores"
    return parse(f"({inputs}) => (int64 y) {{ {nodes} }}", **NUMBERS)


def candidates(images, classes, count):
    corners = np.random.default_rng(count).uniform(0, 40, (images, count, 2)).astype(np.float32)
    boxes = np.concatenate([corners, corners + 9], axis=2)
    return {"boxes": boxes, "scores": random(images, classes, count, seed=count)}


@pytest.mark.parametrize("use", USES)
def test_a_suppression_keeps_as_many_boxes_as_are_read(use, device):
    nodes, most = USES[use]
    steps = prim.all_primitives(compile_for(detector(nodes)).graph)
    (suppression,) = [x for x in steps if isinstance(x, prim.Suppress)]
    assert sizes.high(suppression.output.shape[2]) == most
    shapes = (1, 1, 60), (1, 1, 4), (2, 3, 2), (2, 2, 30), (1, 1, 1)
    assert_matches_onnxruntime(detector(nodes), [candidates(*x) for x in shapes], device)


def selections(classes, shape="N, C"):
    """The best three scores above zero in each column, as torchvision's SSD finds them."""
    nodes = [
        f"""column{i} = Gather<axis = 1>(x, number{i})
        above{i} = Greater(column{i}, least) found{i} = NonZero(above{i})
        places{i} = Transpose(found{i}) scores{i} = GatherND(column{i}, places{i})
        count{i} = Shape(scores{i}) k{i} = Min(count{i}, three)
        best{i}, order{i} = TopK(scores{i}, k{i}) again{i} = Gather(scores{i}, order{i})"""
        for i in range(classes)
    ]
    joined = ", ".join(f"again{i}" for i in range(classes))
    return parse(
        f"(float[{shape}] x) => (float y) {{ {' '.join(nodes)} y = Concat<axis = 0>({joined}) }}",
        least=np.float32(0),
        three=[3],
        **{f"number{i}": np.array(i) for i in range(classes)},
    )


def read_backs(model):
    return kinds(compile_for(model)).count("read back")


def test_the_counts_of_all_classes_are_read_back_together(device):
    model = selections(5)
    assert read_backs(model) == 1
    feeds = [{"x": random(n, 5, seed=seed)} for n in (2500, 4, 1) for seed in (0, 0, 0, 1)]
    assert_matches_onnxruntime(model, [*feeds, {"x": -np.ones((7, 5), np.float32)}], device)


def test_a_pass_that_crashes_is_undone(monkeypatch, undoes_an_optimization):
    monkeypatch.setattr("lockstep.compiler.rewrite.read_backs._merged", lambda _: 1 // 0)
    compilation = compile_for(model := selections(3))
    assert kinds(compilation).count("read back") == 3
    assert "'merge_read_backs' was undone" in compilation.ledger.warnings[0]
    assert "merge_read_backs" not in {x.rule for x in compilation.ledger.applied}
    assert_matches_onnxruntime(model, {"x": random(9, 3)}, "cpu")


def test_counts_of_a_fixed_length_are_merged_in_groups(device):
    model = selections(35, "2100, 35")
    assert read_backs(model) == 2
    assert_matches_onnxruntime(model, [{"x": random(2100, 35, seed=i) - 3} for i in (0, 1)], device)


def test_a_check_that_a_count_relies_on_moves_with_it(device):
    with pytest.raises(InvalidArgument, match="index 4 is out of range for an axis of length 4"):
        open_model(selections(5), device).run({"x": random(9, 4)})


FIRST = "a = Greater(x, least) p = Compress(x, a)"
SECOND = "b = Less(z, least) q = Compress(z, b) y = Concat<axis = 0>(p, q)"


@pytest.mark.parametrize(
    ("between", "count"),
    [
        ("z = Identity(x)", 1),
        ("z = Neg(p)", 2),
        ("n = Shape(p) z = Slice(x, zero, n)", 2),
        # It would have to stay in memory beside the first one's operands.
        ("z = Neg(x)", 2),
        # It holds only if the first count is right.
        ("n = Shape(p) m = Concat<axis = 0>(three, n) z, rest = Split(x, m)", 2),
    ],
)
def test_a_count_waits_for_what_it_depends_on(between, count, device):
    graph = f"(float[N] x) => (float y) {{ {FIRST} {between} {SECOND} }}"
    model = parse(graph, least=np.float32(0), **NUMBERS)
    assert read_backs(model) == count
    assert_matches_onnxruntime(model, {"x": np.float32([-1, 2, -3, 4, 5, -6, 7])}, device)


def test_suppressions_of_each_class_are_read_back_together(device):
    nodes = [
        f"s{i} = Slice(scores, {first}, {end}, one)"
        f" r{i} = NonMaxSuppression(boxes, s{i}, five, overlap)"
        for i, (first, end) in enumerate([("zero", "one"), ("one", "two"), ("two", "three")])
    ]
    graph = "(float[1, N, 4] boxes, float[1, 3, N] scores) => (int64 y)"
    model = parse(f"{graph} {{ {' '.join(nodes)} y = Concat<axis = 0>(r0, r1, r2) }}", **NUMBERS)
    assert read_backs(model) == 1
    assert_matches_onnxruntime(model, [candidates(1, 3, n) for n in (40, 3)], device)
