"""What every generic GPU kernel has: its signature, its place in the grid, shared memory."""

from __future__ import annotations

import contextlib
import copy
import operator
import re
from collections.abc import Callable

from lockstep.compiler.codegen.built import PLACEHOLDER, Built, Settings, named_source
from lockstep.compiler.codegen.cuda.geometry import WARP, busy_grid, grid_for
from lockstep.compiler.codegen.cuda.request import LINE_BYTES, Request
from lockstep.compiler.codegen.llvm import builder as llvm
from lockstep.compiler.codegen.llvm.builder import I32, I64, POINTER, Type, Value
from lockstep.compiler.codegen.llvm.renderer import Renderer
from lockstep.compiler.ir.sizes import Size

CHOICE_BYTES = LINE_BYTES
_MOST_STATIC_SHARED_BYTES, _SHARED_ALIGNMENT = 48 << 10, 16
_FIRST_WITH_MATCH, _FIRST_WITH_REDUX, _SCHEDULERS = 70, 80, 4


class Frame:
    """A kernel with so many `threads` in a block. All its indices have 64 bits.

    One that `is_pass` works on what an earlier launch of the same kernel has left in `scratch`.
    One that `waits_later` fetches its own weights, and touches nothing else before its `wait`.
    One that `runs_alone` lets the next kernel start only as it ends.
    """

    def __init__(
        self,
        request: Request,
        threads: int = 256,
        *,
        is_pass: bool = False,
        waits_later: bool = False,
        runs_alone: bool = False,
    ) -> None:
        template, self._request, self.threads = request.template, request, threads
        self._module = llvm.Module()
        self._shared: dict[str, tuple[Type, int]] = {}
        self._planned: list[Size] = []
        self._barrier = "llvm.nvvm.barrier.cta.sync.aligned.all"
        types = [POINTER] * len(template.buffers) + [I64] * len(template.sizes) + [POINTER, I64]
        types += [I64] * is_pass
        self.function = self._module.function(PLACEHOLDER, llvm.VOID, types, gpu_threads=threads)
        own, self._is_pass = list(self.function.arguments), is_pass
        self.pass_number = own.pop() if is_pass else self.function.constant(I64, 0)
        *own, self.scratch, self._follows = own
        self.scope = Renderer.over(self.function, template, own)
        self.scope.aligned = request.aligned_buffers
        self.thread = self._register("tid")
        if request.knows_the_method and request.target.overlaps_kernels:
            self._pass_over_unless_chosen()
        if request.target.overlaps_kernels and not waits_later:
            self._fetch_weights()
            self.wait()
            if not runs_alone:
                self.start_the_next()
        if request.method is not None:
            self._leave_unless_chosen(request.method)

    def _leave_unless_chosen(self, method: int) -> None:
        """An earlier pass has left its choice at the start of scratch memory."""
        assert self._is_pass
        with self.function.when(self.function.load(I32, self.scratch).differs_from(method)):
            self.function.finish()
        self.scratch += CHOICE_BYTES

    def _pass_over_unless_chosen(self) -> None:
        """Without holding up the next launch, so that all pass while the other method runs."""
        function, method = self.function, self._request.method
        assert method is not None
        with function.when(function.load(I32, self.scratch).differs_from(method)):
            self.start_the_next()
            self._wait_if(self._register("ctaid").equals(0))
            function.finish()

    @property
    def block(self) -> Value:
        return self._register("ctaid")

    def _fetch_weights(self) -> None:
        function = self.function
        for buffer, lines in self._request.lines_to_fetch:
            first = self._register("ctaid") * self.threads + self.thread
            with function.loop(first, lines, self._register("nctaid") * self.threads) as line:
                address = self.scope.buffers[buffer] + line * LINE_BYTES
                function.assembly("prefetch.L2 [$0];", "l", address)

    def take_over(self) -> None:
        """Waits for the kernel before this one, and lets the next one start."""
        self.wait()
        self.start_the_next()

    def wait(self) -> None:
        """For the kernel before this one."""
        if self._request.target.overlaps_kernels:
            is_first = self._follows.equals(0)
            self._wait_if(llvm.constant(llvm.I1, 1) if self._is_pass else is_first)

    def start_the_next(self) -> None:
        """Only after the `wait`, on which the other kernels of a group rely."""
        if self._request.target.overlaps_kernels:
            self.function.assembly("griddepcontrol.launch_dependents;", "")

    def load_once(self, count: int, address: Value) -> Value:
        """So many aligned words, which the caches drop before anything else."""
        function, type = self.function, Type(f"{{{', '.join(['i32'] * count)}}}")
        if count == 1:
            return function.load(I32.times(count), address, aligned=count)
        registers = ", ".join(f"${number}" for number in range(count))
        text = f"ld.global.cs.v{count}.b32 {{{registers}}}, [${count}];"
        words = function.emit(
            type, f'call {type} asm sideeffect "{text}", "{"=r," * count}l"({address})'
        )
        return function.joined(
            [function.emit(I32, f"extractvalue {words}, {x}") for x in range(count)]
        )

    def _wait_if(self, condition: Value) -> None:
        with self.function.when(condition):
            self.function.assembly("griddepcontrol.wait;", "~{memory}")

    def _register(self, name: str) -> Value:
        value = self.function.call(I32, f"llvm.nvvm.read.ptx.sreg.{name}.x")
        return self.function.convert("zext", value, I64)

    def planned(self, size: Size) -> Size:
        """The same size, which the plan then computes. As an argument it takes no register."""
        arguments = *self._request.template.sizes, *self._planned
        if not isinstance(size, int) and size not in arguments:
            self._planned.append(size)
            self.scope.define(size, self.function.add_argument(I64))
        return size

    def word(self, size: Size) -> Value:
        """A planned size as an i32."""
        return self.function.low_word(self.scope.size(self.planned(size)))

    def pieces(self, count: Size) -> contextlib.AbstractContextManager[Value]:
        """Loops over this block's share of the pieces of work."""
        return self.function.loop(
            self._register("ctaid"), self.scope.size(count), self._register("nctaid")
        )

    def places_by_warp(self, count: int) -> list[Value]:
        """This thread's among so many, of which each warp has a stretch of successive ones."""
        thread, stretch = self.function.low_word(self.thread), count // self.threads * WARP
        return [thread // WARP * stretch + thread % WARP + x for x in range(0, stretch, WARP)]

    def shared(self, element: Type, count: int) -> Value:
        """An array in shared memory, in which a boolean takes a byte."""
        element = element if element.bits > 1 else llvm.I8
        name = f"@shared{len(self._shared)}"
        self._shared[name] = element, count
        return Value(Type("ptr addrspace(3)"), name)

    def _text_and_dynamic_bytes(self, spreads: bool) -> tuple[str, int]:
        """Shared memory is all static or all dynamic, as the launcher counts only the latter."""
        starts, end = {}, 0
        for name, (element, count) in self._shared.items():
            starts[name] = -(-end // _SHARED_ALIGNMENT) * _SHARED_ALIGNMENT
            end = starts[name] + count * element.lanes * element.bits // 8
        declarations, aligned = self._module.declarations, f"align {_SHARED_ALIGNMENT}"
        if end <= _MOST_STATIC_SHARED_BYTES and not spreads:
            for name, (element, count) in self._shared.items():
                array = f"[{count} x {element}]"
                declarations[name] = (
                    f"{name} = internal addrspace(3) global {array} undef, {aligned}"
                )
            return str(self._module), 0
        declarations["@dynamic"] = f"@dynamic = external addrspace(3) global [0 x i8], {aligned}"

        def placed(name: re.Match[str]) -> str:
            return f"getelementptr (i8, ptr addrspace(3) @dynamic, i64 {starts[name[0]]})"

        return re.sub(r"@shared\d+", placed, str(self._module)), end

    def in_a_register(self, number: int) -> Value:
        """An i32 whose value `ptxas` cannot see, as it does not know that `follows` is 0 or 1.

        Two logical operations become one instruction only if at most one operand is a constant.
        """
        return self.function.convert("trunc", self._follows >> 1, I32) + number

    def within(self, counter: Value) -> Frame:
        """For the body of a loop with this i32, which is never negative.

        The thread's number seems to depend on that, so nothing that derives from it is hoisted.
        Such values would take the registers in which an inner loop keeps its loads in flight.
        """
        function, inner = self.function, copy.copy(self)
        thread = function.low_word(self.thread) + (counter >> I32.bits - 1)
        inner.thread = function.convert("zext", thread, I64)
        return inner

    def forbid_unrolling(self) -> None:
        """Of the loop whose body starts here."""
        self.function.assembly(r".pragma \22nounroll\22;", "")

    def held(self, array: Value) -> Value:
        """The address of a shared array, which `ptxas` would else derive anew at each use.

        From Hopper on, that reads a slow special register. What a shuffle gives, it has to keep.
        """
        address = self.exchange(self.function.convert("ptrtoint", array, I64), 1)
        return self.function.convert("inttoptr", address, array.type)

    def specialized(self, threads: int) -> Frame:
        """For warps that take different branches, and meet at as many barriers in each.

        The warps of each scheduler follow each other in its numbering. Its sums are over the first
        so many `threads`.
        """
        warp, frame = self.thread // WARP, copy.copy(self)
        warp = warp % _SCHEDULERS * (self.threads // WARP // _SCHEDULERS) + warp // _SCHEDULERS
        frame.thread, frame.threads = warp * WARP + self.thread % WARP, threads
        frame._barrier = "llvm.nvvm.barrier.cta.sync.all"
        return frame

    def barrier(self) -> None:
        self.function.call(llvm.VOID, self._barrier, llvm.constant(I32, 0))

    def warp_barrier(self) -> None:
        self.function.call(llvm.VOID, "llvm.nvvm.bar.warp.sync", llvm.constant(I32, -1))

    def count_threads(self, condition: Value) -> Value:
        """Those of the block in which it holds. A barrier too."""
        name = "llvm.nvvm.barrier.cta.red.popc.aligned.all"
        return self.function.call(I32, name, llvm.constant(I32, 0), condition)

    def exchange(self, value: Value, distance: int) -> Value:
        """The value of the thread in this warp whose number differs by the bit `distance`."""
        function, bits = self.function, Type(f"i{value.type.bits}")
        wide = function.convert("zext", function.convert("bitcast", value, bits), I64)
        every_lane, step, last_lane = (llvm.constant(I32, x) for x in (-1, distance, 31))
        result = llvm.constant(I64, 0)
        for shift in range(0, bits.bits, 32):
            word = function.convert("trunc", wide >> shift, I32)
            word = function.call(
                I32, "llvm.nvvm.shfl.sync.bfly.i32", every_lane, word, step, last_lane
            )
            result |= function.convert("zext", word, I64) << shift
        return function.convert("bitcast", function.convert("trunc", result, bits), value.type)

    def warp_reduce(self, value: Value, combine: Callable[[Value, Value], Value]) -> Value:
        """A butterfly reduction, which leaves the whole warp's result in each of its threads."""
        for distance in (16, 8, 4, 2, 1):
            value = combine(value, self.exchange(value, distance))
        return value

    def _warp_prefix_sum(self, count: Value) -> tuple[Value, Value]:
        """The sum over this warp's earlier threads, and that over all of them."""
        function, before = self.function, self.function.constant(count.type, 0)
        for distance in (1, 2, 4, 8, 16):
            other = self.exchange(count, distance)
            before += function.select((self.thread & distance).differs_from(0), other, 0)
            count += other
        return before, count

    def block_prefix_sum(self, count: Value) -> tuple[Value, Value]:
        """Likewise over the block. A barrier must pass before a loop gets here again."""
        before, in_warp = self._warp_prefix_sum(count)
        earlier, total = self.prefix_sum_of_warps(in_warp)
        return before + earlier, total

    def prefix_sum_of_warps(self, count: Value) -> tuple[Value, Value]:
        """Likewise of one i32 for each warp."""
        function, warps = self.function, self.threads // WARP
        lane, warp, totals = self.thread % WARP, self.thread // WARP, self.shared(count.type, warps)
        with function.when(lane.equals(0)):
            function.store(count, totals, warp)
        self.barrier()
        other = function.load(count.type, totals, function.minimum(lane, warps - 1))
        earlier, total = (
            self._warp_sum(function.select(lane < x, other, 0)) for x in (warp, warps)
        )
        return earlier, total

    def _warp_sum(self, count: Value) -> Value:
        if self._request.target.capability < _FIRST_WITH_REDUX:
            return self.warp_reduce(count, operator.add)
        return self.function.call(I32, "llvm.nvvm.redux.sync.add", count, llvm.constant(I32, -1))

    def ballot(self, condition: Value) -> Value:
        """An i32 with a bit for each thread of this warp in which the condition holds."""
        every_lane = llvm.constant(I32, -1)
        return self.function.call(I32, "llvm.nvvm.vote.ballot.sync", every_lane, condition)

    @property
    def can_match(self) -> bool:
        return self._request.target.capability >= _FIRST_WITH_MATCH

    def match(self, word: Value) -> Value:
        """An i32 with a bit for each thread of this warp that has the same word."""
        return self.function.call(I32, "llvm.nvvm.match.any.sync.i32", llvm.constant(I32, -1), word)

    def built(
        self, pieces: Size, *, scratch: Size = 0, is_rare: bool = False, spreads: bool = False
    ) -> Built:
        if self._request.target.overlaps_kernels:
            # A kernel that follows must not end before the one that it runs beside.
            self._wait_if(self._register("ctaid").equals(0))
        if self._request.method is not None:
            pieces = busy_grid(self._request, pieces, self.threads)
        kind = self._request.template.kernel.kind
        text, nbytes = self._text_and_dynamic_bytes(
            spreads and self._request.target.overlaps_kernels
        )
        settings = Settings(
            self.threads // WARP,
            is_rare=is_rare,
            spreads=spreads,
            dynamic_shared_bytes=nbytes,
        )
        return Built(
            named_source("ptx", kind, text, settings),
            grid_for(pieces),
            scratch=scratch if self._request.method is None else scratch + CHOICE_BYTES,
            pass_number=0 if self._is_pass else None,
            planned=tuple(self._planned),
        )
