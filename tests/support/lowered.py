"""Looks at what a model is lowered to."""

from lockstep.compiler.frontend.load import load_model
from lockstep.compiler.ir import primitives as prim
from lockstep.compiler.lowering.walk import lower_model


def lower(model):
    """The graph of the variant that is made at load."""
    return lower_model(load_model(model.SerializeToString()), {}).graph


def runs_natively(loop):
    stacks = loop.results[len(loop.initial) :]
    return (
        not loop.varying
        and not any(isinstance(x, prim.Barrier) for x in loop.body.primitives)
        and not any(extent in loop.binds for stack in stacks for extent in stack.shape[1:])
    )
