"""Which of an engine's code a device can run."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass

from lockstep.program.cards import card_spec
from lockstep.program.target import CpuTarget, gpu_name
from lockstep.runtime.cuda.device import CudaDevice
from lockstep.runtime.device import Device
from lockstep.runtime.processor import host_target
from lockstep.store.engine import StoredCode


@dataclass(frozen=True)
class Hardware:
    """What stored code may rely on in a device. `capability` is None for the CPU."""

    host: CpuTarget
    capability: int | None = None
    shared_memory: int = 0
    allows_tensor_cores: bool = True

    @staticmethod
    def of(device: Device) -> Hardware:
        if isinstance(device, CudaDevice):
            card = device.card
            return Hardware(
                host_target(), card.capability, card.shared_memory, device.allows_tensor_cores
            )
        assert isinstance(device.target, CpuTarget)
        return Hardware(device.target)

    @property
    def name(self) -> str:
        return self.host.name if self.capability is None else gpu_name(self.capability, self.host)

    def obstacle(self, code: StoredCode) -> str | None:
        """Why the code cannot run here. Code for a GPU has a part for the host too."""
        if (code.capability is None) != (self.capability is None):
            return f"its code for {code.name} needs the {'CPU' if self.capability else 'GPU'}"
        if _platform(code.triple) != _platform(self.host.triple):
            return f"its code for {code.name} needs an {code.triple} host"
        if missing := sorted(code.features - set(self.host.features.split(","))):
            return f"its code for {code.name} needs a processor with {','.join(missing)}"
        if code.capability is None or self.capability is None:
            return None
        # The driver compiles PTX for any newer card. A cubin is machine code.
        native = (self.capability, *card_spec(self.capability).takes_cubins_of)
        if code.capability > self.capability or (code.has_cubins and code.capability not in native):
            return f"its code for {code.name} does not run on {self.name}"
        if (code.has_cubins or code.has_mma) and not self.allows_tensor_cores:
            return f"its code for {code.name} uses tensor cores, which are switched off"
        if code.shared_memory > self.shared_memory:
            return f"its code for {code.name} needs {code.shared_memory} bytes of shared memory"
        return None

    def best_of(self, stored: Iterable[StoredCode]) -> StoredCode | None:
        runnable = [code for code in stored if self.obstacle(code) is None]

        def merit(code: StoredCode) -> tuple[int, ...]:
            is_own = code.capability == self.capability
            return is_own, code.has_cubins, code.capability or 0, len(code.features)

        return max(runnable, key=merit, default=None)

    def is_underused_by(self, code: StoredCode) -> bool:
        if self.capability is None or code.capability is None:
            return code.name != self.host.name
        has_tensor_cores = card_spec(self.capability).has("tensor cores")
        return has_tensor_cores and self.allows_tensor_cores and code.capability != self.capability


def _platform(triple: str) -> tuple[str, ...]:
    """A triple without its vendor, which differs between builds of LLVM for one system."""
    architecture, _, *system = triple.split("-")
    return architecture, *system
