"""CUDA graphs of a segment's kernels.

They are built node by node. Stream capture would fail whenever another thread of the process
waits for the whole context, as `torch.cuda.synchronize()` does, and would fail that thread too.
"""

from __future__ import annotations

import ctypes
from collections.abc import Iterable
from typing import Any

from lockstep.program.abi import Node
from lockstep.runtime.calls import Calls
from lockstep.runtime.cuda.card import Card
from lockstep.runtime.native import word_address

_CLUSTER_SHAPE = 4
# The driver's `CUlaunchAttributeValue`.
_Attribute = ctypes.c_uint * 16
# A `CUgraphEdgeData` of the programmatic type, from the programmatic port.
_PROGRAMMATIC_EDGE = bytes([1, 0, 1, 0, 0, 0, 0, 0])


class Graph:
    """A chain of `launches`, each given as `Node` records and its number among them.

    A launch takes its arguments from the table as it is when the launch is drawn.
    """

    def __init__(self, card: Card, calls: Calls, launches: Iterable[tuple[Any, int]]) -> None:
        driver, handles = card.driver, list[ctypes.c_void_p]()
        source = card.own(driver.handle("cuGraphCreate", 0), "cuGraphDestroy")
        for nodes, number in launches:
            previous = ctypes.byref(handles[-1]) if handles else None
            is_early = previous is not None and nodes[number * Node.WORDS + Node.STARTS_EARLY]
            waits_for = (None, 0) if is_early or previous is None else (previous, 1)
            record = word_address(nodes, number * Node.WORDS)
            node = ctypes.c_void_p(
                driver.handle("cuGraphAddKernelNode", source.handle, *waits_for, record)
            )
            if (cluster := calls.cluster_of(number)) > 1:
                shape = _Attribute(cluster, 1, 1)
                driver.call("cuGraphKernelNodeSetAttribute", node, _CLUSTER_SHAPE, shape)
            if is_early:
                edge = previous, ctypes.byref(node), _PROGRAMMATIC_EDGE
                driver.call("cuGraphAddDependencies_v2", source.handle, *edge, 1)
            handles.append(node)
        # An update names a node of the source.
        self._driver, self._source, self._nodes = driver, source, handles
        self.handle = driver.handle("cuGraphInstantiateWithFlags", source.handle, 0)
        self._executable = card.own(self.handle, "cuGraphExecDestroy")

    def update(self, position: int, nodes: Any, number: int) -> None:
        """Gives the launch at a position in the chain the grid and arguments that it has now."""
        record = word_address(nodes, number * Node.WORDS)
        self._driver.call(
            "cuGraphExecKernelNodeSetParams", self.handle, self._nodes[position], record
        )
