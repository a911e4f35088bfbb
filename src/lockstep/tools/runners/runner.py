"""An engine by its name on the command line, kept running in a child process."""

from __future__ import annotations

import re
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any, Self

from lockstep.api.providers import CPU, CUDA
from lockstep.children.process import Child, ChildFailed, this_python
from lockstep.diagnosis.running import RunFailed, Values
from lockstep.errors import DeviceError, InvalidArgument
from lockstep.tools.engines import Engine
from lockstep.tools.runners.releases import RELEASE, python_for

# The folder of the modules that children serve.
SERVED = Path(__file__).with_name("child")
_DEVICES = ("cpu", "cuda", "reference")
_PROVIDERS = {
    "onnxruntime": [CPU],
    "onnxruntime:cuda": [CUDA, CPU],
    "onnxruntime:tensorrt": ["TensorrtExecutionProvider", CUDA, CPU],
}
_MOST_START_SECONDS = 120


class ChildRunner:
    """Runs models when it is called, in a child that starts on demand and after each crash."""

    def __init__(
        self,
        name: str,
        seconds: float,
        precision: str = "fp32",
        progress: Callable[[str], None] | None = None,
    ) -> None:
        pinned = re.fullmatch(f"onnxruntime==({RELEASE})", name)
        if not pinned and name not in (*_DEVICES, *_PROVIDERS):
            choices = ", ".join([*_DEVICES, *_PROVIDERS])
            raise InvalidArgument(f"{name!r} is no runner. Choose {choices} or onnxruntime==X.Y.Z.")
        Engine(name, precision)
        self.name, self.seconds, self.version = name, seconds, ""
        self.is_lockstep = name in _DEVICES
        self._release = pinned and pinned[1]
        self.providers = _PROVIDERS.get(name, [CUDA if name == "cuda" else CPU])
        # On the GPU, onnxruntime multiplies in TF32 unless it is told otherwise.
        self.precision = "tf32" if CUDA in _PROVIDERS.get(name, ()) else precision
        self._child: Child | None = None
        self.progress, self._runs = progress or (lambda _: None), 0

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *failure: object) -> None:
        if self._child is not None:
            self._child.__exit__()
        self._child = None

    def __call__(self, source: Path | bytes, feed: Values, **settings: Any) -> list[Any]:
        """Runs a model. `settings` are the keywords of `run` in the child's engine module."""
        model = str(source) if isinstance(source, Path) else source
        self.started()
        self._runs += 1
        what = "the whole model" if isinstance(source, Path) else "a model derived from it"
        self.progress(f"Run {self._runs} on {self.name}: {what}")
        return self.call("run", model=model, feed=dict(feed), **self._choice(), **settings)

    def call(self, function: str, **arguments: Any) -> list[Any]:
        try:
            return list(self.started().call(self.seconds, function, **arguments))
        except ChildFailed as failure:
            raise RunFailed(failure.kind, str(failure)) from None

    @property
    def last_child(self) -> Child:
        """The child that took the last request, which it may not have survived."""
        assert self._child is not None
        return self._child

    def started(self) -> Child:
        """The running child. Raises DeviceError if the engine or its device is not there."""
        if self._child is not None and self._child.alive:
            return self._child
        self.__exit__()
        self.progress(f"Starting {self.name}")
        module = "lockstep_engine" if self.is_lockstep else "onnxruntime_engine"
        python = python_for(self._release) if self._release else this_python()
        self._child = Child(python, SERVED / module)
        try:
            self.version = self._child.call(_MOST_START_SECONDS, "start", **self._choice())
        except ChildFailed as failure:
            self.__exit__()
            advice = "Install it with pip" if "No module" in str(failure) else "Choose another"
            reason = str(failure).rstrip(".")
            raise DeviceError(f"The runner {self.name} cannot start: {reason}. {advice}.") from None
        return self._child

    def _choice(self) -> dict[str, Any]:
        if self.is_lockstep:
            return {"device": self.name, "precision": self.precision}
        return {"providers": self.providers}

    def opening_lines(
        self,
        disabled: Sequence[str] = (),
        optimize: bool = True,
        entries: Mapping[str, str] | None = None,
    ) -> list[str]:
        """Python that opens the model `path` as a `session`, through the public interface."""
        package = "lockstep" if self.is_lockstep else "onnxruntime"
        lines, arguments, entries = [f"import {package}"], ["path"], dict(entries or {})
        if disabled and self.is_lockstep:
            entries["optimization.disable_specified_optimizers"] = ";".join(disabled)
        if not optimize or entries:
            lines.append(f"options = {package}.SessionOptions()")
            arguments.append("options")
        if not optimize:
            level = f"{package}.GraphOptimizationLevel.ORT_DISABLE_ALL"
            lines.append(f"options.graph_optimization_level = {level}")
        lines += [f"options.add_session_config_entry{entry!r}" for entry in entries.items()]
        on_gpu = [(CUDA, {"precision": self.precision})]
        arguments.append(f"providers={on_gpu if self.name == 'cuda' else self.providers!r}")
        if disabled and not self.is_lockstep:
            arguments.append(f"disabled_optimizers={{{', '.join(map(repr, disabled))}}}")
        return [*lines, f"session = {package}.InferenceSession({', '.join(arguments)})"]
