"""The records in which kernels report a bad value, such as an index that is out of range."""

from __future__ import annotations

import ctypes
from collections.abc import Sequence

from lockstep.errors import InvalidArgument, describe_fault
from lockstep.program.abi import Fault
from lockstep.runtime.workspace import Workspace


class Faults:
    """A workspace's fault records. `addresses` are the values of the sites' symbols."""

    def __init__(self, sites: Sequence[str], workspace: Workspace) -> None:
        self.words, first = workspace.shared_words(len(sites) * Fault.WORDS)
        self.addresses = {site: first + 8 * Fault.WORDS * i for i, site in enumerate(sites)}
        self._zeros = bytes(self.words)

    def clear(self) -> None:
        if bytes(self.words) != self._zeros:
            ctypes.memset(self.words, 0, len(self._zeros))

    def check(self) -> None:
        """Raises the first fault. The kernels have finished."""
        if bytes(self.words) == self._zeros:
            return
        for number, site in enumerate(self.addresses):
            record = self.words[number * Fault.WORDS : (number + 1) * Fault.WORDS]
            if record[Fault.EXTENT_PLUS_ONE]:
                extent = record[Fault.EXTENT_PLUS_ONE] - 1
                raise InvalidArgument(describe_fault(site, record[Fault.INDEX], extent))
