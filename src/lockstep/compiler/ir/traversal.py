"""Walking and rebuilding expression DAGs, without recursion."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Mapping

from lockstep.compiler.ir import expressions as ex
from lockstep.compiler.ir import sizes
from lockstep.compiler.ir.expressions import Apply, Checked, Expr, Fold, Load, SizeValue, Tensor
from lockstep.compiler.ir.scalar_ops import SCALAR_OPS
from lockstep.compiler.ir.sizes import Index, Leaf, Shape, Size

_LONGEST_INDICES = 100
_CHECK_COST = 2


def postorder(
    roots: Iterable[Expr],
    skip: Callable[[Expr], bool] | None = None,
    stop: Callable[[Expr], bool] | None = None,
) -> list[Expr]:
    """Each node once, after its children. It leaves out what it `skip`s and enters no `stop`."""
    order: list[Expr] = []
    seen: set[Expr] = set()
    stack: list[tuple[Expr | None, Iterator[Expr]]] = [(None, iter(roots))]
    while stack:
        for node in stack[-1][1]:
            if node in seen:
                continue
            seen.add(node)
            if skip is not None and skip(node):
                continue
            if node.children and (stop is None or not stop(node)):
                stack.append((node, iter(node.children)))
                break
            order.append(node)
        else:
            if (finished := stack.pop()[0]) is not None:
                order.append(finished)
    return order


def loads_in(*roots: Expr) -> list[Load]:
    return [node for node in postorder(roots) if isinstance(node, Load)]


def has_accumulator(*roots: Expr) -> bool:
    return any(isinstance(node, ex.Accumulator) for node in postorder(roots))


def tensors_in(*roots: Expr) -> list[Tensor]:
    return list(dict.fromkeys(load.tensor for load in loads_in(*roots)))


def values_in(extents: Iterable[Size]) -> list[Expr]:
    """Sizes as expressions, so that the walkers here can see what they depend on."""
    return [ex.scalar(size) for size in extents if not isinstance(size, int)]


def cost_of(root: Expr, skip: Callable[[Expr], bool] | None = None) -> int:
    """A rough count of the instructions that one evaluation takes, leaving out index tests."""
    cost = 0
    for node in postorder([root], skip):
        if isinstance(node, Checked):
            cost += _CHECK_COST
        elif isinstance(node, Apply) and not any(isinstance(x, SizeValue) for x in node.operands):
            cost += SCALAR_OPS[node.name].cost if node.name in SCALAR_OPS else 1
    return cost


def is_view(body: Expr) -> bool:
    """Whether a map with this body only moves elements, by indices that depend on no data."""
    return isinstance(body, Load) and len(loads_in(body)) == 1


def is_tangled(load: Load) -> bool:
    """Whether its indices are too long to go through another view, which may double them."""
    return sum(map(sizes.length_of, load.at)) > _LONGEST_INDICES


def rebuild(node: Expr, operands: tuple[Expr, ...], own_sizes: Shape) -> Expr:
    """`node` with other operands and sizes, simplified anew."""
    if operands == node.operands and own_sizes == node.sizes:
        return node
    match node:
        case SizeValue():
            return ex.scalar(own_sizes[0], node.dtype)
        case Load():
            return ex.load(node.tensor, own_sizes, operands[0])
        case Checked():
            return ex.checked(operands[0], own_sizes[0], operands[1], own_sizes[1])
        case Fold():
            return Fold(node.operation, node.over, operands[0])
        case Apply(name="select"):
            return ex.select(*operands)
        case Apply(name="cast"):
            return ex.cast(operands[0], node.dtype)
        case Apply(name="bitcast"):
            return ex.bitcast(operands[0], node.dtype)
    assert isinstance(node, Apply)
    return ex.apply(node.name, *operands)


def transform(
    root: Expr,
    visit: Callable[[Expr], Expr] | None = None,
    replacements: Mapping[Leaf, Size] | None = None,
) -> Expr:
    """Rebuild bottom up, replacing leaves of sizes and passing each new node through `visit`."""
    if visit is None and not replacements:
        return root
    leaves = dict(replacements or {})
    results: dict[Expr, Expr] = {}
    for node in postorder([root]):
        for leaf in node.computed:
            if results[leaf.value] is not leaf.value:
                leaves[leaf] = ex.to_size(results[leaf.value])
        operands = tuple([results[operand] for operand in node.operands])
        own_sizes = node.sizes
        if leaves and own_sizes:
            own_sizes = tuple([sizes.substitute(size, leaves) for size in own_sizes])
        result = rebuild(node, operands, own_sizes)
        if isinstance(result, Fold) and not leaves.keys().isdisjoint(result.over):
            result = ex.fold(result.operation, [leaves.get(x, x) for x in result.over], result.body)
        # A node that simplified to one of its operands has been visited already.
        results[node] = result if visit is None or result in operands else visit(result)
    return results[root]


def substitute(root: Expr, replacements: Mapping[Leaf, Size]) -> Expr:
    return transform(root, None, replacements)


def replace(root: Expr, replacements: Mapping[Expr, Expr]) -> Expr:
    """Replace whole subexpressions, none of which may contain another."""
    return transform(root, lambda node: replacements.get(node, node))


def guarded(root: Expr, guard: Expr) -> Expr:
    """`root` where `guard` holds and zero elsewhere, where it neither loads nor faults."""
    if guard is ex.TRUE:
        return root

    def restrict(node: Expr) -> Expr:
        if isinstance(node, Load):
            return ex.load(node.tensor, node.at, guard & node.guard)
        if isinstance(node, Checked):
            return ex.checked(node.value, node.extent, guard & node.guard, node.site)
        return node

    return ex.select(guard, transform(root, restrict), 0)


def inline_all(root: Expr, bodies: Mapping[Tensor, Expr]) -> Expr:
    """`root` with the body of each of these tensors in the place of its loads."""
    return transform(
        root,
        lambda x: inline(x, bodies[x.tensor]) if isinstance(x, Load) and x.tensor in bodies else x,
    )


def inline(load: Load, body: Expr) -> Expr:
    """The value of `load`, given the body of the map that defines its tensor."""
    at = sizes.bind_indices(sizes.loop_indices(load.tensor.shape), load.at)
    for fold in [node for node in postorder([body] if at else []) if isinstance(node, Fold)]:
        # The reader's own fold may have a variable of the same name, which must stay apart.
        brought = frozenset().union(*(sizes.indices_of(at.get(x, 0)) for x in fold.indices))
        at |= {x: Index(f"{x.name}_", x.extent) for x in fold.over if x in brought}
    value = substitute(body, at)
    # A body that is the same all along an axis would drop the checks of that axis's index.
    for variable, index in at.items() if load.may_fault else ():
        if variable not in body.indices:
            value = ex.select(ex.keeping_checks(index), value, 0)
    if is_view(body) and isinstance(value, Load):
        # Any loads in its indices are the reader's, which a guard would make its own copies of.
        return ex.select(load.guard, ex.load(value.tensor, value.at, load.guard & value.guard), 0)
    return guarded(value, load.guard)
