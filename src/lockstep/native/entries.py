"""The functions that the C library calls. Each exception becomes a status."""

from __future__ import annotations

import ctypes
import logging
import os
from collections.abc import Callable
from typing import Any

from lockstep import errors
from lockstep.api.providers import get_available_providers
from lockstep.api.session import InferenceSession
from lockstep.dtypes import DType
from lockstep.models.loading import compiles_in_child
from lockstep.native import interface as c
from lockstep.native.description import describe_metadata, describe_ports
from lockstep.native.options import check_provider, session_options
from lockstep.native.sessions import HostedSession
from lockstep.native.sources import source_digest
from lockstep.native.values import read, write
from lockstep.runtime.cuda.card import usable_card
from lockstep.runtime.cuda.copying import new_tensor
from lockstep.runtime.tensors import GpuTensor
from lockstep.store.cache import wait_for_writes

_FAIL = 1
_CODES: dict[type[BaseException], int] = {
    errors.InvalidArgument: 2,
    errors.NoSuchFile: 3,
    errors.CompilerError: 5,
    errors.RuntimeException: 6,
    errors.InvalidProtobuf: 7,
    errors.UnsupportedModel: 9,
    errors.InvalidGraph: 10,
    errors.DeviceError: 11,
}

# C holds bare pointers to these.
_callbacks: list[object] = []


def connect(digest: str, services: int, entries: int) -> None:
    """The library calls this once, with the addresses of its two tables."""
    if digest != source_digest():
        raise errors.Fail(
            "This libonnxruntime.so was built by another version of lockstep. Write it again "
            "with `lockstep native`."
        )
    host, table = c.Host(services), c.Entries.from_address(entries)
    answers = _Answers(host)
    for name, prototype, *_ in c.Entries._fields_:
        _callbacks.append(callback := prototype(_with_status(host, getattr(answers, name))))
        setattr(table, name, callback)
    logging.getLogger("lockstep").addHandler(_HostLog(host))


def _with_status(host: c.Host, function: Callable[..., None]) -> Callable[..., int]:
    def call(*arguments: Any) -> int:
        token = compiles_in_child.set(True)
        try:
            function(*arguments)
        except c.Failure as failure:
            return failure.status
        except BaseException as error:
            code, message = _CODES.get(type(error), _FAIL), _explain(error)
            return int(host.call.new_status(code, message.encode(errors="backslashreplace")))
        finally:
            compiles_in_child.reset(token)
        return 0

    return call


def _explain(error: BaseException) -> str:
    if isinstance(error, errors.LockstepError | OSError):
        return str(error)
    if isinstance(error, MemoryError):
        return "There is not enough memory. Use smaller inputs."
    if isinstance(error, KeyboardInterrupt):
        return "The call was interrupted."
    return f"lockstep failed with {error!r}. Please report this."


def _bytes_at(address: int, nbytes: int) -> bytes:
    """`ctypes.string_at` stops at 2 GB."""
    return bytes((ctypes.c_char * nbytes).from_address(address))


class _HostLog(logging.Handler):
    def __init__(self, host: c.Host) -> None:
        super().__init__()
        self._host = host

    def emit(self, record: logging.LogRecord) -> None:
        severity = record.levelno // logging.DEBUG - 1
        self._host.call.log(severity, record.getMessage().encode(errors="backslashreplace"))


class _Answers:
    """One method for each field of `Entries`. Whatever is in C comes as its address."""

    def __init__(self, host: c.Host) -> None:
        self._host = host

    def load(
        self,
        path: bytes | None,
        content: int,
        nbytes: int,
        settings: int,
        described: int,
        metadata: int,
        handle: int,
    ) -> None:
        options, providers = session_options(c.Settings.from_address(settings))
        model = _bytes_at(content, nbytes) if path is None else os.fsdecode(path)
        host, session = self._host, InferenceSession(model, options, list(providers.items()))
        describe_ports(host, described, session._runner.signature)
        describe_metadata(host, metadata, session.get_modelmeta())
        began = session.get_profiling_start_time_ns()
        host.add_setting(metadata, c.FIELD, "profiling_start_time_ns", began)
        # Some hosts exit without running the handlers that would wait for this.
        wait_for_writes()
        ctypes.c_int64.from_address(handle).value = host.hold(HostedSession(host, session))

    def run(self, model: int, request: int) -> None:
        self._host.held[model].run(c.Request.from_address(request))

    def explain_fault(self, recording: int) -> None:
        self._host.held[recording].loan.raise_fault()

    def end_profiling(self, model: int, answer: int) -> None:
        name = self._host.held[model].session.end_profiling()
        self._host.add_setting(answer, c.FIELD, "file", name)

    def list_providers(self, answer: int) -> None:
        for name in get_available_providers():
            self._host.add_setting(answer, c.PROVIDER, name)

    def check_provider(self, name: bytes, settings: int) -> None:
        check_provider(name.decode(), c.Settings.from_address(settings))

    def allocate(self, gpu: int, nbytes: int, out: int) -> None:
        block = new_tensor((max(nbytes, 1),), DType.UINT8, usable_card(gpu).ordinal)
        assert isinstance(block, GpuTensor)
        self._host.held[block.address] = block
        ctypes.c_size_t.from_address(out).value = block.address

    def copy(self, source: int, target: int) -> None:
        tensor = read(c.Value.from_address(source))
        write(self._host, c.Value.from_address(target), tensor, "The tensor to be copied")

    def synchronize(self, gpu: int) -> None:
        usable_card(gpu).synchronize()

    def release(self, handles: Any, count: int) -> None:
        for handle in handles[:count]:
            self._host.release(handle)

    def finish(self) -> None:
        """The interpreter is never finalized, so this does what that would."""
        wait_for_writes()
        for held in list(self._host.held.values()):
            if isinstance(held, HostedSession):
                held.session.end_profiling()
