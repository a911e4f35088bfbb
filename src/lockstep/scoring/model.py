"""How each worker opens the very same model, and only the first of them compiles it."""

from __future__ import annotations

import contextlib
import hashlib
import logging
import threading
from collections.abc import Collection, Iterator
from dataclasses import dataclass, replace

import filelock

from lockstep.api.options import RunOptions
from lockstep.dtypes import Array, DType
from lockstep.errors import DeviceError, InvalidArgument, LockstepError, OperatorError
from lockstep.host.operator_file import file_in_effect
from lockstep.models.feeds import arrange_feed
from lockstep.models.runner import open_compiled
from lockstep.program.signature import Port, has_rows
from lockstep.program.target import Options
from lockstep.runtime.control import Control
from lockstep.scoring.hardware import require_compiled
from lockstep.scoring.independence import Independence
from lockstep.store import cache
from lockstep.store.folder import usable_folder
from lockstep.store.source import Source
from lockstep.tools.engines import Engine
from lockstep.tools.feeds import make_feed
from lockstep.tools.hub import locate_model

Tensors = dict[str, Array]

_MOST_WARMING_SECONDS = 60


@dataclass(frozen=True)
class Recipe:
    """All that a worker needs to open the model. Without `outputs`, all are given.

    `batch_size` is the most rows that are merged into one run. With a `digest`, a model that has
    other bytes is refused.
    """

    model: str
    engine: Engine
    outputs: tuple[str, ...] = ()
    batch_size: int = 32
    digest: str | None = None


@dataclass(frozen=True)
class TensorPort:
    """A tensor input or output. An extent that the model leaves open is None."""

    name: str
    dtype: DType
    shape: tuple[int | None, ...]


class Model:
    """A loaded model whose inputs and chosen outputs are all tensors. Its `recipe` has a digest."""

    def __init__(self, recipe: Recipe, gpu: int = 0) -> None:
        require_compiled(recipe.engine.device)
        self._device, source = recipe.engine.new_device(gpu), Source(locate_model(recipe.model))
        with _turn_to_compile(recipe.model):
            self._runner = open_compiled(source, self._device, Options(recipe.engine.precision))
        digest = _with_operators(source)
        if recipe.digest not in (None, digest):
            raise InvalidArgument(
                f"{source.subject} has changed since the first worker loaded it, or its data or "
                "operators have. This worker would give other answers. Restore the files, or start "
                "anew."
            )
        self.recipe, self.signature = replace(recipe, digest=digest), self._runner.signature
        advice = "Feed this model through lockstep.InferenceSession."
        ports = self.signature.inputs
        self.inputs = [_tensor_port(x, advice) for x in ports if not x.has_default]
        self._defaults = [_tensor_port(x, advice) for x in ports if x.has_default]
        self._with_rows = {x.name for x in self.inputs + self._defaults if has_rows(x.shape, 1)}
        names = self._runner.output_names
        if unknown := [name for name in recipe.outputs if name not in names]:
            raise InvalidArgument(f"The model has no output {unknown}. It has {names}.")
        advice = f"Choose others of {names} with --only, or `outputs` in Python."
        self._positions = {name: names.index(name) for name in recipe.outputs or names}
        outputs = self.signature.outputs
        self.outputs = [_tensor_port(outputs[x], advice) for x in self._positions.values()]
        self.independence = Independence(source, list(self._positions))

    def __reduce__(self) -> tuple[type[Model], tuple[Recipe]]:
        return Model, (self.recipe,)

    def takes(self, feed: Tensors) -> bool:
        """Whether the feed's names, types and shapes are as declared."""
        try:
            arrange_feed(self.signature, feed)
        except InvalidArgument:
            return False
        return True

    def has_rows(self, name: str, array: Array) -> bool:
        """Whether merged feeds are joined in this input."""
        return name in self._with_rows and array.ndim > 0

    def rows(self, feed: Tensors) -> int:
        """The first extent that all inputs with rows share. 0 if there is none."""
        extents: set[int] = set()
        for name in self._with_rows:
            if name in feed:
                extents.update(feed[name].shape[:1])
        return extents.pop() if len(extents) == 1 else 0

    def inputs_among(self, names: Collection[str]) -> list[TensorPort]:
        """All required inputs, which must be among the names, and those with a default that are."""
        if missing := [port.name for port in self.inputs if port.name not in names]:
            raise InvalidArgument(
                f"The model's inputs {missing} are missing. There are only {list(names)}."
            )
        return self.inputs + [port for port in self._defaults if port.name in names]

    def run(self, feed: Tensors) -> Tensors:
        results = self._runner.run(feed)
        return {name: results[position] for name, position in self._positions.items()}

    def warm_up(self) -> None:
        """Runs on seeded data, which the model may well reject, or loop over for ever."""
        switch = RunOptions()
        alarm = threading.Timer(_MOST_WARMING_SECONDS, setattr, (switch, "terminate", True))
        alarm.start()
        try:
            self._runner.run(make_feed(self.signature), Control(switch))
        except DeviceError:
            raise
        except OperatorError as error:
            logging.getLogger("lockstep").warning("A first run on seeded data failed: %s", error)
        except LockstepError:
            pass
        finally:
            alarm.cancel()

    def check_device(self) -> None:
        """Raises a sticky error: one after which CUDA fails every call until the process ends."""
        if card := getattr(self._device, "card", None):
            card.synchronize()


def _with_operators(source: Source) -> str:
    """The model's digest, with that of its operators' text and of what their lowerings do."""
    if (file := file_in_effect()) is None:
        return source.digest
    from lockstep.compiler.frontend.load import load_model
    from lockstep.compiler.lowering.walk import lower_model

    return f"{source.digest}+{file.digest}+{lower_model(load_model(source), {}).user_trace}"


def _tensor_port(port: Port, advice: str) -> TensorPort:
    if port.type.kind != "tensor" or port.type.dtype is None:
        raise InvalidArgument(f"{port.name!r} is a {port.type}, not a tensor. {advice}")
    shape = tuple(x if isinstance(x, int) else None for x in port.type.shape or ())
    return TensorPort(port.name, port.type.dtype, shape)


@contextlib.contextmanager
def _turn_to_compile(model: str) -> Iterator[None]:
    """Workers that share a cache folder wait for each other, and then find the model in it."""
    name = hashlib.sha256(model.encode(errors="surrogateescape")).hexdigest()[:32]
    with contextlib.ExitStack() as stack:
        # The load itself warns of a folder that cannot be written.
        with contextlib.suppress(OSError):
            (folder := usable_folder()).mkdir(mode=0o700, parents=True, exist_ok=True)
            stack.enter_context(filelock.FileLock(folder / f"{name}.lock"))
        yield
        cache.wait_for_writes()
