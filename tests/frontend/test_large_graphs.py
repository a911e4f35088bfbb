"""Loading takes work in proportion to the number of nodes, and a stack that does not grow."""

import cProfile

import pytest
from support import large_graphs
from support.compiling import compile_for
from support.engines import assert_matches_onnxruntime
from support.lowered import lower
from support.models import parse, random

from lockstep.compiler.codegen import plan


def growth(work, graph, count, factor):
    """How many times as many function calls a graph needs that is `factor` times as large."""

    def calls(model):
        profile = cProfile.Profile()
        profile.runcall(work, model)
        return sum(entry.callcount for entry in profile.getstats())

    work(graph(10))
    small = calls(graph(count))
    return calls(graph(count * factor)) / small


@pytest.mark.parametrize("graph", large_graphs.GRAPHS)
def test_lowering_grows_linearly(graph):
    assert growth(lower, graph, 100, 3) < 4


@pytest.mark.scaling
@pytest.mark.parametrize("graph", large_graphs.GRAPHS)
def test_compiling_grows_linearly_up_to_10000_nodes(graph):
    assert growth(compile_for, graph, 1000, 10) < 13


@pytest.mark.parametrize("graph", [large_graphs.growing_sizes, large_graphs.slices])
def test_deep_sizes_are_cut_without_changing_the_result(device, graph):
    assert_matches_onnxruntime(graph(200), [{"x0": random(n, 4)} for n in (7, 2, 30)], device)


def test_the_steps_of_an_unrolled_loop_share_a_kernel(device):
    model = large_graphs.unrolled(5 * 24)
    feeds = [{"x": random(24, n, 4), "h0": random(n, 4)} for n in (3, 40)]
    assert_matches_onnxruntime(model, feeds, device)
    assert len(compile_for(model).sources) == len(compile_for(large_graphs.unrolled(200)).sources)


def test_slices_at_fixed_offsets_share_a_kernel(device):
    names = [f"y{i}" for i in range(24)]
    nodes = " ".join(
        f"i{i} = Constant<value_int = {i}>() s{i} = Gather<axis = 1>(x, i{i}) y{i} = Softmax(s{i})"
        for i in range(24)
    )
    model = parse(f"(float[3, 24, 6] x) => (float {', float '.join(names)}) {{ {nodes} }}")
    assert_matches_onnxruntime(model, [{"x": random(3, 24, 6)}], device)
    assert sum(name.startswith(("map", "reduce")) for name in compile_for(model).sources) == 2


def test_a_plan_that_is_too_long_to_optimize_is_right(monkeypatch):
    monkeypatch.setattr(plan, "_MOST_OPTIMIZED_LINES", 0)
    model = large_graphs.slices(20)
    assert any("optnone" in source.text for source in compile_for(model).sources.values())
    assert_matches_onnxruntime(model, [{"x0": random(n, 4)} for n in (7, 2)], "cpu")
