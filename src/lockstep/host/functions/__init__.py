"""The host functions, one module for each family."""

from lockstep.host.functions import (
    containers,
    images,
    loops,
    maps,
    numerals,
    numpy_operators,
    patterns,
    selection,
    strings,
)
