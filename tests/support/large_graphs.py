"""Graphs of about `count` nodes, each stressing another part of the compiler."""

import numpy as np
import onnx.parser

from support.models import parse, random


def _repeated(step, count, **weights):
    """`step` turns `x{i}` into `x{j}`, with one node on each line."""
    repeats = count // len(step.strip().splitlines())
    nodes = "\n".join(step.format(i=i, j=i + 1) for i in range(repeats))
    return parse(f"(float[N, 4] x0) => (float x{repeats}) {{ {nodes} }}", **weights)


def chain(count):
    return _repeated("a{i} = Neg(x{i}) \n x{j} = Add(a{i}, x0)", count)


def wide(count):
    branches = "\n".join(f"b{i} = Mul(x0, w{i})" for i in range(count))
    joined = ", ".join(f"b{i}" for i in range(count))
    weights = {f"w{i}": random(4, seed=i) for i in range(count)}
    return parse(f"(float[N, 4] x0) => (float y) {{ {branches} y = Sum({joined}) }}", **weights)


def views(count):
    step = """t{i} = Transpose(x{i})
        u{i} = Unsqueeze(t{i}, zero)
        x{j} = Reshape(u{i}, rows)"""
    return _repeated(step, count, zero=[0], rows=[-1, 4])


def shape_arithmetic(count):
    step = """s{i} = Shape<end = 1>(x{i})
        n{i} = Add(s{i}, one)
        m{i} = Sub(n{i}, one)
        c{i} = Concat<axis = 0>(m{i}, four)
        x{j} = Reshape(x{i}, c{i})"""
    return _repeated(step, count, one=[1], four=[4])


def growing_sizes(count):
    """One size that every node makes a longer expression of."""
    steps = "\n".join(
        f"h{i} = Div(s{i}, two) a{i} = Add(h{i}, s0) s{i + 1} = Min(a{i}, most)"
        for i in range(count // 3)
    )
    nodes = f"s0 = Shape(x0) {steps} y = ConstantOfShape(s{count // 3})"
    return parse(f"(float[N, 4] x0) => (float y) {{ {nodes} }}", two=[2], most=[50])


def slices(count):
    """One extent that every node makes a longer expression of."""
    step = "s{i} = Slice(x{i}, one, last) \n x{j} = Pad(s{i}, pads)"
    return _repeated(step, count, one=[1], last=[-1], pads=[1, 0, 1, 0])


def products(count):
    step = "p{i} = MatMul(x{i}, w) \n x{j} = Softmax(p{i})"
    return _repeated(step, count, w=random(4, 4))


def barriers(count):
    """Every step has a size that depends on data."""
    step = """m{i} = ReduceMax<keepdims = 0>(x{i}, one)
        k{i} = Less(m{i}, limit)
        x{j} = Compress<axis = 0>(x{i}, k{i})"""
    return _repeated(step, count, one=[1], limit=np.float32(1))


def branches(count):
    step = """s{i} = ReduceSum<keepdims = 0>(x{i})
        c{i} = Less(s{i}, zero)
        x{j} = If(c{i}) <then_branch = yes () => (float[] a{i}) {{
            a{i} = Neg(x{i}) }}, else_branch = no () => (float[] b{i}) {{
            b{i} = Sin(x{i}) }}>"""
    return _repeated(step, count, zero=np.float32(0))


def function_calls(count):
    model = _repeated("x{j} = own.F(x{i})", count, domains={"own": 1})
    model.functions.append(
        onnx.parser.parse_function(
            '<domain: "own", opset_import: ["": 21]> F (a) => (b) { b = Neg(a) }'
        )
    )
    return model


def many_inputs(count):
    names = [f"x{i}" for i in range(count)]
    inputs = ", ".join(f"float[N, 1] {name}" for name in names)
    return parse(f"({inputs}) => (float y) {{ y = Concat<axis = 1>({', '.join(names)}) }}")


def unrolled(count):
    """A recurrence, each of whose steps reads another slice of `x`."""
    steps = count // 5
    nodes = "\n".join(
        f"""i{i} = Constant<value_int = {i}>() s{i} = Gather(x, i{i})
        p{i} = MatMul(h{i}, w) a{i} = Add(p{i}, s{i}) h{i + 1} = Tanh(a{i})"""
        for i in range(steps)
    )
    header = f"(float[{steps}, N, 4] x, float[N, 4] h0) => (float h{steps})"
    return parse(f"{header} {{ {nodes} }}", w=random(4, 4) / 2)


GRAPHS = [
    chain,
    wide,
    views,
    shape_arithmetic,
    growing_sizes,
    slices,
    products,
    barriers,
    branches,
    function_calls,
    many_inputs,
    unrolled,
]
