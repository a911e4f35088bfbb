"""The host as the device of a GPU's model that only handles text."""

from __future__ import annotations

from lockstep.program.program import Program
from lockstep.runtime.cpu.device import CpuDevice, CpuWorkspace
from lockstep.runtime.cuda.device import CudaDevice
from lockstep.runtime.device import Device
from lockstep.runtime.workspace import Workspace


def device_for(program: Program, chosen: Device) -> Device:
    if isinstance(chosen, CudaDevice) and program.is_for_cpu:
        return _HostBeside(chosen)
    return chosen


class _HostBeside(CpuDevice):
    def __init__(self, gpu: CudaDevice) -> None:
        super().__init__(gpu.host_threads)
        self._gpu = gpu

    def new_workspace(self) -> Workspace:
        return _WorkspaceBeside(self._gpu, self.threads, self._worker_code)


class _WorkspaceBeside(CpuWorkspace):
    def __init__(self, gpu: CudaDevice, threads: int, worker_code: bytes) -> None:
        super().__init__(threads, worker_code)
        self._gpu = gpu

    def follow_caller(self) -> None:
        """Work on the caller's own stream may still read an output that is bound on the GPU."""
        if self._gpu.stream is not None:
            with self._gpu.card.entered():
                self._gpu.card.driver.call("cuStreamSynchronize", self._gpu.stream)
