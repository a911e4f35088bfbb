"""How each worker opens the model, so that only the first of them compiles it."""

from __future__ import annotations

import contextlib
import functools
import hashlib
from collections.abc import Collection, Iterator
from dataclasses import dataclass
from pathlib import Path

import filelock

from lockstep.api.options import SessionOptions
from lockstep.api.providers import CPU, CUDA
from lockstep.api.session import InferenceSession, NodeArg
from lockstep.compiler.frontend.load import load_model
from lockstep.compiler.rows.proof import has_rows
from lockstep.compiler.rows.prover import Prover
from lockstep.dtypes import Array, DType
from lockstep.errors import InvalidArgument
from lockstep.models.feeds import arrange_feed
from lockstep.program.signature import ValueType
from lockstep.store import cache
from lockstep.tools.engines import Engine
from lockstep.tools.hub import locate_model

Tensors = dict[str, Array]

_DTYPES = {str(ValueType("tensor", dtype)): dtype for dtype in DType}


@dataclass(frozen=True)
class Recipe:
    """All that a worker needs to open the model. Without `outputs`, all are given.

    `batch_size` is the most rows that are merged into one run.
    """

    model: str
    engine: Engine
    outputs: tuple[str, ...] = ()
    batch_size: int = 32


@dataclass(frozen=True)
class TensorPort:
    """An extent that the model leaves open is None."""

    name: str
    dtype: DType
    shape: tuple[int | None, ...]


class Model:
    """A session whose inputs and chosen outputs are all tensors."""

    def __init__(self, recipe: Recipe) -> None:
        self.recipe, self._path = recipe, locate_model(recipe.model)
        self._session = _open_session(recipe, self._path)
        advice = "Feed this model through lockstep.InferenceSession."
        self.inputs = [_tensor_port(x, advice) for x in self._session.get_inputs()]
        defaults = self._session.get_overridable_initializers()
        self._defaults = [_tensor_port(x, advice) for x in defaults]
        self._declared = {port.name: port.shape for port in self.inputs + self._defaults}
        outputs = {x.name: x for x in self._session.get_outputs()}
        if unknown := [name for name in recipe.outputs if name not in outputs]:
            raise InvalidArgument(f"The model has no output {unknown}. It has {list(outputs)}.")
        advice = f"Choose others of {list(outputs)} with --only, or `outputs` in Python."
        chosen = dict.fromkeys(recipe.outputs or outputs)
        self.outputs = [_tensor_port(outputs[name], advice) for name in chosen]

    def __reduce__(self) -> tuple[type[Model], tuple[Recipe]]:
        return Model, (self.recipe,)

    @functools.cached_property
    def prover(self) -> Prover:
        return Prover(lambda: load_model(self._path), [port.name for port in self.outputs])

    def takes(self, feed: Tensors) -> bool:
        """Whether the feed's names, types and shapes are as declared."""
        try:
            arrange_feed(self.prover.signature, feed)
        except InvalidArgument:
            return False
        return True

    def has_rows(self, name: str, array: Array) -> bool:
        """Whether merged feeds are joined in this input."""
        return has_rows(self._declared[name], array.ndim)

    def inputs_among(self, names: Collection[str]) -> list[TensorPort]:
        """All required inputs, which must be among the names, and those with a default that are."""
        if missing := [port.name for port in self.inputs if port.name not in names]:
            raise InvalidArgument(
                f"The model's inputs {missing} are missing. There are only {list(names)}."
            )
        return self.inputs + [port for port in self._defaults if port.name in names]

    def run(self, feed: Tensors) -> Tensors:
        names = [port.name for port in self.outputs]
        return dict(zip(names, self._session.run(names, feed), strict=True))


def _tensor_port(declared: NodeArg, advice: str) -> TensorPort:
    if declared.type not in _DTYPES:
        raise InvalidArgument(f"{declared.name!r} is a {declared.type}, not a tensor. {advice}")
    shape = tuple(x if isinstance(x, int) else None for x in declared.shape)
    return TensorPort(declared.name, _DTYPES[declared.type], shape)


def _open_session(recipe: Recipe, path: Path) -> InferenceSession:
    engine = recipe.engine
    if engine.device not in ("cpu", "cuda"):
        raise InvalidArgument(f"On Ray, the device is cpu or cuda, not {engine.device}.")
    if engine.device == "cuda":
        # Without a GPU, the session's own error would speak of a list of providers.
        engine.new_device()
    settings = SessionOptions()
    settings.intra_op_num_threads = engine.threads
    with _turn_to_compile(recipe.model):
        provider = CUDA if engine.device == "cuda" else CPU
        return InferenceSession(path, settings, [(provider, {"precision": engine.precision})])


@contextlib.contextmanager
def _turn_to_compile(model: str) -> Iterator[None]:
    """Workers that share a cache folder wait for each other, and then find the model in it."""
    name = hashlib.sha256(model.encode(errors="surrogateescape")).hexdigest()[:32]
    with contextlib.ExitStack() as stack:
        # The session itself warns of a folder that cannot be written.
        with contextlib.suppress(OSError):
            cache.cache_folder().mkdir(mode=0o700, parents=True, exist_ok=True)
            stack.enter_context(filelock.FileLock(cache.cache_folder() / f"{name}.lock"))
        yield
        cache.wait_for_writes()
