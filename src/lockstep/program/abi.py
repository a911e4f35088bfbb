"""The records that generated code and the runtime share. Each is an array of 64-bit words."""

from __future__ import annotations

import enum

ALIGNMENT = 256
# The widest load of a GPU thread. Its kernels take every buffer to start at a multiple of this.
VECTOR_BYTES = 16
# What the driver keeps of a multiprocessor's shared memory for each block.
RESERVED_SHARED_BYTES = 1 << 10
# In any tensor, stored or not. Below this, no count of bytes or of tasks overflows.
MOST_ELEMENTS = 1 << 48


class Table(enum.IntEnum):
    """The first slots of a segment's table."""

    ARENA = 0
    ARENA_BYTES = 1
    SCRATCH_BYTES = 2
    FIRST_FREE = 3


class Fault(enum.IntEnum):
    """What a kernel leaves at a fault site. The record is all zeros until then."""

    EXTENT_PLUS_ONE = 0
    INDEX = 1
    WORDS = 2


class Call(enum.IntEnum):
    """One launch. `ARGUMENTS` points to pointers to the arguments; `COUNT` and `WORK` to slots.

    A plain copy has pointers to the slots of its `SOURCE` and its `TARGET`, and is skipped if they
    hold one address.

    The rest is for the GPU. A kernel that `WAITS` for the one before it may be started early. One
    that `FOLLOWS` may be so only beside a kernel of its own `GROUP`.
    """

    FUNCTION = 0
    ARGUMENTS = 1
    COUNT = 2
    WORK = 3
    THREADS = 4
    SHARED_MEMORY = 5
    CLUSTER = 6
    WAITS = 7
    GROUP = 8
    FOLLOWS = 9
    MATRICES = 10
    MATRIX_COUNT = 11
    SOURCE = 12
    TARGET = 13
    WORDS = 14


class Matrix(enum.IntEnum):
    """What the driver needs to write a tensor map for TMA to `MAP`.

    `ADDRESS` points to a slot, and `SHAPE` to the first of the `MatrixShape` slots. `BOX` holds a
    tile's columns in its lower half, and its rows in its upper half.
    """

    MAP = 0
    ADDRESS = 1
    SHAPE = 2
    TYPE = 3
    SWIZZLE = 4
    BOX = 5
    WORDS = 6


class MatrixShape(enum.IntEnum):
    """The consecutive slots of a matrix's shape. The strides count elements."""

    COLUMNS = 0
    ROWS = 1
    ROW_BYTES = 2
    ROW_STRIDE = 3
    COLUMN_STRIDE = 4


class Launcher(enum.IntEnum):
    """The argument of a launch function, which returns 0 or a driver's error code.

    With `NODES`, the GPU's function launches nothing, and fills in a `Node` for each call there.
    """

    CALLS = 0
    CALL_COUNT = 1
    POOL = 2
    SCRATCH = 3
    SCRATCH_STRIDE = 4
    DRIVER_LAUNCH = 5
    DRIVER_ENCODE = 6
    STREAM = 7
    MULTIPROCESSORS = 8
    SHARED_MEMORY = 9
    NODES = 10
    WORDS = 11


class Node(enum.IntEnum):
    """A launch as the driver's `CUDA_KERNEL_NODE_PARAMS`, and whether it starts early.

    `GEOMETRY` is four words: the extents of the grid and of a block, and the shared memory.
    """

    FUNCTION = 0
    GEOMETRY = 1
    ARGUMENTS = 5
    STARTS_EARLY = 7
    WORDS = 8


class Repeater(enum.IntEnum):
    """The argument of the repeat function, which runs iterations `ITERATION` to `STOP` of a loop.

    It returns 0, a failed check's number, or a launch's error negated. `CONDITION` is null or
    points to a byte that ends the loop when it is 0. `CARRIED` points to `Carried` records and
    `STACKS` to `Stack` records.
    """

    PLAN = 0
    TABLE = 1
    LAUNCH = 2
    LAUNCHER = 3
    ITERATION = 4
    STOP = 5
    ITERATION_SLOT = 6
    CONDITION = 7
    CARRIED = 8
    CARRIED_COUNT = 9
    STACKS = 10
    STACK_COUNT = 11
    WORDS = 12


class Carried(enum.IntEnum):
    """Pointers to the slots of a carried value, and the buffer to write after the next one."""

    INPUT_SLOT = 0
    OUTPUT_SLOT = 1
    SPARE = 2
    WORDS = 3


class Stack(enum.IntEnum):
    OUTPUT_SLOT = 0
    STRIDE = 1
    WORDS = 2


class Pool(enum.IntEnum):
    """A thread pool, followed by a `Worker` for each thread. Busy words have their own lines.

    The launch function that sets `TAKEN` has the pool to itself, and clears it when it returns.
    """

    THREADS = 0
    ACQUIRE = 1
    RELEASE = 2
    FUNCTION = 16
    ARGUMENTS = 17
    TASKS = 18
    CHUNKS = 19
    SCRATCH = 20
    SCRATCH_STRIDE = 21
    JOB = 22
    FINISHED = 32
    TAKEN = 40
    WORDS = 48


class Worker(enum.IntEnum):
    """One thread of a pool.

    `CHUNKS` holds the first chunk left in its upper half, and the end in its lower half. The thread
    itself notes the `LAST_TASK` that it ran, and the number of that one's job.
    """

    CHUNKS = 0
    SLEEPING = 1
    LOCK = 2
    LAST_JOB = 8
    LAST_TASK = 9
    WORDS = 16


class Interner(enum.IntEnum):
    """The argument of the function that gives `HANDLES` to `COUNT` of Python's strings.

    One that is not in the table `KNOWN` goes into `NEW`, and is numbered from `KNOWN_COUNT` on. The
    result is how many did, or -1. It calls Python through the last two fields, and needs the GIL.
    """

    OBJECTS = 0
    COUNT = 1
    HANDLES = 2
    KNOWN = 3
    KNOWN_COUNT = 4
    NEW = 5
    AS_UTF8 = 6
    CLEAR_ERROR = 7


class TextTable(enum.IntEnum):
    """A hash table. Each of its 2**`BITS` slots has 32 bits: 0, or an entry's number plus one."""

    SLOTS = 0
    ENTRIES = 1
    BITS = 2


class TextEntry(enum.IntEnum):
    """A string in a table. Python owns its `BYTES`. It first came at the `POSITION`."""

    KEY = 0
    LENGTH = 1
    BYTES = 2
    POSITION = 3
    WORDS = 4


CPU_LAUNCH = "lockstep_launch_cpu"
CUDA_LAUNCH = "lockstep_launch_cuda"
FORMAT_INTEGERS = "lockstep_format_integers"
HAVE_TYPE = "lockstep_have_type"
INTERN = "lockstep_intern"
REPEAT = "lockstep_repeat"
WORKER = "lockstep_worker"
