"""The `trtexec` command. Its flags and its log are those of NVIDIA's tool, not of the others."""

import contextlib
import logging
import os
import sys
import time
from collections.abc import Iterator

import typer

import lockstep
from lockstep.cli.commands import BAD_INPUT, FAULT_FOUND
from lockstep.cli.failures import TRACEBACK_VARIABLE, explain
from lockstep.cli.operators import use_operators
from lockstep.cli.terminal import compile_progress, print_table, say
from lockstep.text import harmless

SETTINGS = {"ignore_unknown_options": True, "allow_extra_args": True, "help_option_names": []}
_MARKS = {logging.DEBUG: "V", logging.INFO: "I", logging.WARNING: "W"}


class _Log(logging.Handler):
    """A log handler in trtexec's format. Warnings and errors go to stderr."""

    def emit(self, record: logging.LogRecord) -> None:
        mark = _MARKS.get(record.levelno, "E")
        line = f"[{time.strftime('%m/%d/%Y-%H:%M:%S')}] [{mark}] {harmless(record.getMessage())}"
        print(line, file=sys.stdout if mark in "VI" else sys.stderr, flush=True)


@contextlib.contextmanager
def _logging(is_verbose: bool) -> Iterator[logging.Logger]:
    logger, handler = logging.getLogger("lockstep"), _Log()
    level = logger.level
    logger.addHandler(handler)
    logger.setLevel(logging.DEBUG if is_verbose else logging.INFO)
    try:
        yield logger
    finally:
        logger.removeHandler(handler)
        logger.setLevel(level)


def trtexec(context: typer.Context) -> None:
    """Build and time an engine, with the flags of TensorRT's trtexec."""
    from lockstep.tools.trtexec.running import run_trtexec
    from lockstep.tools.trtexec.settings import parse_settings

    words = context.args
    if not words or {"--help", "-h"} & set(words):
        _print_help()
        raise typer.Exit(0 if words else BAD_INPUT)
    # Scripts search for the test's name as well as for the verdict.
    test = f"TensorRT.trtexec [lockstep v{lockstep.__version__}] # lockstep trtexec"
    say(" ".join(["&&&& RUNNING", test, *words]))
    status = FAULT_FOUND
    with _logging("--verbose" in words) as logger:
        try:
            settings = parse_settings(words)
            use_operators(context, settings.path("operators"))
            with compile_progress() as progress:
                status = 0 if run_trtexec(settings, progress) else FAULT_FOUND
        except Exception as error:
            if os.environ.get(TRACEBACK_VARIABLE):
                raise
            message, status = explain(error)
            logger.error("%s", " ".join(message.split()))
        finally:
            say(" ".join(["&&&& FAILED" if status else "&&&& PASSED", test, *words]))
    raise typer.Exit(status)


def _print_help() -> None:
    from lockstep.tools.trtexec.flags import SUPPORTED

    say("Usage: lockstep trtexec --onnx=FILE | --loadEngine=FILE [FLAGS]", "")
    print_table(["flag", "meaning"], [[f"--{flag}", text] for flag, text in SUPPORTED.items()])
    say("", "Other flags of trtexec are accepted if they leave the result as it is.")
