"""Steps that run in NumPy on the host: strings, containers, small data-dependent work.

The runtime and the reference interpreter call the same functions.
"""

from lockstep.host import functions as _functions  # noqa: F401  (registers them)
from lockstep.host.calling import HostFunction
from lockstep.host.objects import NoValue, ObjectTable

__all__ = ["HostFunction", "NoValue", "ObjectTable"]
