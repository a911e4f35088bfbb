"""What differs between operating systems: code pages, open files, processes and the machine.

`posix` serves Linux and macOS, and says what each function does. `windows` has the same names, and
builds on `win32` and `access_lists`.
"""

import sys

if sys.platform == "win32":
    from lockstep.system.windows import *  # noqa: F403
else:
    from lockstep.system.posix import *  # noqa: F403
