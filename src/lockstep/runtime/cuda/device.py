"""Puts Programs on a GPU."""

from __future__ import annotations

import dataclasses
import functools
import logging
from collections.abc import Sequence
from weakref import WeakValueDictionary

from lockstep import system
from lockstep.errors import DeviceError, TensorCoresFailed
from lockstep.program import abi
from lockstep.program.cards import card_spec
from lockstep.program.memory import address_of
from lockstep.program.program import GpuFunction, Program, Weight
from lockstep.program.target import CudaTarget
from lockstep.runtime.calls import Installed, KernelCode
from lockstep.runtime.cuda.card import Card, Owned, open_card
from lockstep.runtime.cuda.memory import Budget
from lockstep.runtime.cuda.presence import triton_version
from lockstep.runtime.cuda.workspace import CudaWorkspace
from lockstep.runtime.device import Device
from lockstep.runtime.native import Library
from lockstep.runtime.processor import host_target
from lockstep.runtime.workspace import Workspace

_MOST_DYNAMIC_SHARED_MEMORY = 8
# Graphs have edges for programmatic dependent launch from CUDA 12.3 on.
_FIRST_WITH_PROGRAMMATIC_EDGES = 12030
# The share of a card's memory that faster forms of the weights may take.
_SPARE_SHARE = 16

_log = logging.getLogger("lockstep")


@dataclasses.dataclass(frozen=True)
class _Uploaded:
    block: Owned
    address: int


class CudaDevice(Device):
    """Raises `DeviceError` with the reason if the GPU cannot be used.

    `memory_limit` is in bytes. With a `stream`, which the caller owns, all runs are queued on it.
    `host_threads` are for a model that only handles text.
    """

    name = "cuda"

    def __init__(
        self,
        ordinal: int = 0,
        *,
        tensor_cores: bool = True,
        memory_limit: int | None = None,
        stream: int | None = None,
        host_threads: int = 0,
    ) -> None:
        super().__init__()
        self.card = card = open_card(ordinal)
        self._budget, self.stream = Budget(card, memory_limit), stream
        self.allows_tensor_cores, self.host_threads = tensor_cores, host_threads
        self._uploaded: WeakValueDictionary[str, _Uploaded] = WeakValueDictionary()

    @functools.cached_property
    def target(self) -> CudaTarget:  # type: ignore[override]
        """Only a compile asks for it, so an engine neither looks for Triton nor misses it."""
        card = self.card
        triton = _triton_version(card) if self.allows_tensor_cores else None
        spare = card.memory // _SPARE_SHARE if self._budget.capacity.nbytes == card.memory else 0
        stands_in = card.capability != card.true_capability
        return CudaTarget(
            capability=card.capability,
            multiprocessors=card.multiprocessors,
            shared_memory=card.shared_memory,
            triton=triton,
            host=host_target(),
            spare_memory=spare,
            is_professional=not stands_in and "GeForce" not in card.name,
            assembled_for=card.true_capability if stands_in else None,
            allows_tensor_cores=self.allows_tensor_cores,
        )

    def install(self, program: Program) -> Installed:
        library = Library(program.objects, [abi.CUDA_LAUNCH, *program.host_functions()])
        with self.card.entered():
            weights = self._upload(program.weights)
            modules: list[Owned] = []
            kernels, refused = {}, {}
            for function in program.gpu_functions:
                try:
                    kernels[function.name] = self._load(function, modules)
                except DeviceError as error:
                    if not function.is_cubin or "OUT_OF_MEMORY" in str(error):
                        raise
                    refused[function.name] = str(error)
        if refused:
            del weights, modules  # The traceback would keep them on the GPU.
            raise TensorCoresFailed(refused)
        addresses = [piece.address for piece in weights]
        return Installed(library, abi.CUDA_LAUNCH, kernels, addresses, (weights, modules))

    def _upload(self, weights: Sequence[Weight]) -> list[_Uploaded]:
        """The pieces that no other variant has put on the GPU go into one new block."""
        pieces, driver = dict(self._uploaded), self.card.driver
        if lacking := {x.digest: x.content for x in weights if x.digest not in pieces}:
            block = self._budget.allocate(sum(content.size for content in lacking.values()))
            address = block.handle
            for digest, content in lacking.items():
                if size := content.size:
                    driver.call("cuMemcpyHtoDAsync_v2", address, address_of(content), size, None)
                pieces[digest] = _Uploaded(block, address)
                address += size
            driver.call("cuStreamSynchronize", None)
            self._uploaded.update(pieces)
        return [pieces[weight.digest] for weight in weights]

    def _load(self, function: GpuFunction, owners: list[Owned]) -> KernelCode:
        waits = function.waits and self.card.driver.version >= _FIRST_WITH_PROGRAMMATIC_EDGES
        function = dataclasses.replace(function, waits=waits)
        load = functools.partial(_load_function, self.card, function, owners)
        if function.is_rare:
            return KernelCode(0, function, functools.cache(load))
        return KernelCode(load(), function)

    def new_workspace(self) -> Workspace:
        with self.card.entered():
            return CudaWorkspace(self.card, self._budget, self.stream)


def _load_function(card: Card, function: GpuFunction, owners: list[Owned]) -> int:
    driver = card.driver
    owners.append(
        module := card.own(driver.handle("cuModuleLoadData", function.image), "cuModuleUnload")
    )
    handle = driver.handle("cuModuleGetFunction", module.handle, function.name.encode())
    if function.shared_memory:
        # A launch may ask for more than the kernel needs, to spread its blocks.
        most = max(function.shared_memory, card.shared_memory * 3 // 4)
        driver.call("cuFuncSetAttribute", handle, _MOST_DYNAMIC_SHARED_MEMORY, most)
    return handle


def _triton_version(card: Card) -> str | None:
    if not card_spec(card.capability).has("tensor cores"):
        return None
    if (version := triton_version()) is None:
        _log.warning(
            "Triton is not installed, so the tensor cores of the %s stay unused and matrix "
            "products run several times slower. %s",
            card.name,
            system.TRITON_ADVICE,
        )
    return version
