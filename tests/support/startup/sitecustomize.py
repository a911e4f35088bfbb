"""Runs as each child process of a test starts, and notes the optimizations that are undone in it.

It listens to the log, since some tests make sure that a child never imports the compiler.
"""

import logging
import os


def _note_if_undone(record):
    if "was undone" in record.getMessage() and (path := os.environ.get("UNDONE_OPTIMIZATIONS")):
        with open(path, "a") as notes:
            print(record.getMessage(), file=notes)
    return True


logging.getLogger("lockstep").addFilter(_note_if_undone)
