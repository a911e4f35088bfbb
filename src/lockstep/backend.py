"""The `onnx.backend` interface, through which the standard's test runner drives an engine."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import onnx
from onnx.backend import base

import lockstep
from lockstep.dtypes import DType
from lockstep.errors import DeviceError, InvalidArgument

_PROVIDERS = {"CPU": "CPUExecutionProvider", "CUDA": "CUDAExecutionProvider"}


class LockstepRep(base.BackendRep):
    def __init__(self, session: lockstep.InferenceSession) -> None:
        self.session = session

    def run(self, inputs: Any, **options: Any) -> tuple[Any, ...]:
        """`inputs` are given by name, in the model's order, or as one array."""
        if not isinstance(inputs, Mapping):
            values = inputs if isinstance(inputs, list | tuple) else [inputs]
            names = [port.name for port in self.session.get_inputs()]
            if len(values) > len(names):
                raise InvalidArgument(f"{len(values)} values were given for the inputs {names}.")
            inputs = dict(zip(names, values, strict=False))
        names = [port.name for port in self.session.get_outputs()]
        outputs: Any = base.namedtupledict("Outputs", names)
        results: tuple[Any, ...] = outputs(*self.session.run(None, inputs))
        return results


class LockstepBackend(base.Backend):
    """A device is `CPU`, `CUDA`, or `CUDA:1` for the second card."""

    @classmethod
    def supports_device(cls, device: str) -> bool:
        return _PROVIDERS.get(device.partition(":")[0]) in lockstep.get_available_providers()

    @classmethod
    def prepare(cls, model: onnx.ModelProto, device: str = "CPU", **options: Any) -> LockstepRep:
        if not cls.supports_device(device):
            usable = list(filter(cls.supports_device, _PROVIDERS))
            raise DeviceError(f"The device {device!r} is not available. Use one of {usable}.")
        kind, _, number = device.partition(":")
        provider = _PROVIDERS[kind], {"device_id": int(number)} if number else {}
        return LockstepRep(lockstep.InferenceSession(model.SerializeToString(), None, [provider]))

    @classmethod
    def run_node(
        cls,
        node: onnx.NodeProto,
        inputs: Any,
        device: str = "CPU",
        outputs_info: Sequence[tuple[np.dtype[Any], tuple[int, ...]]] | None = None,
        **options: Any,
    ) -> tuple[Any, ...]:
        """`inputs` are arrays. The option `opset_version` defaults to the newest of the domain."""
        feed = dict(zip(filter(None, node.input), map(np.asarray, inputs), strict=True))
        ports = [
            onnx.helper.make_tensor_value_info(name, DType.of(array.dtype).value, array.shape)
            for name, array in feed.items()
        ]
        results = [onnx.ValueInfoProto(name=name) for name in node.output if name]
        known = (x.since_version for x in onnx.defs.get_all_schemas() if x.domain == node.domain)
        opset = options.get("opset_version", max(known, default=1))
        model = onnx.helper.make_model(
            onnx.helper.make_graph([node], node.op_type, ports, results),
            opset_imports=[onnx.helper.make_opsetid(node.domain, opset)],
        )
        return cls.run_model(model, feed, device)


is_compatible = LockstepBackend.is_compatible
prepare = LockstepBackend.prepare
run = run_model = LockstepBackend.run_model
run_node = LockstepBackend.run_node
supports_device = LockstepBackend.supports_device
