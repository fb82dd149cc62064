"""Kernel launches with their memory: placing it, recording the launches as CUDA graphs, and replaying those."""

import functools
import struct
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from itertools import groupby, pairwise
from typing import Any, NamedTuple

import numpy as np

from trainctl.backend import switches
from trainctl.backend.cpu.placement import Lifetime, fit
from trainctl.backend.cpu.runtime.buffers import Allocation
from trainctl.backend.cuda.arguments import THREADS
from trainctl.backend.cuda.driver import Gpu, Owned
from trainctl.backend.cuda.loader import Kernel, compiled, loaded
from trainctl.backend.cuda.memory import Buffer, HostArray, Room, SpreadRows, Table, Temporary
from trainctl.core.arrays import Array, DTypeLike
from trainctl.ir.graph import Label

MICRO_BATCH, UPDATE = range(2)  # a program's phases


class Launch(NamedTuple):
    kernel: Kernel
    blocks: int
    arguments: list[Any]  # records are flattened
    label: Label


class Exchange(NamedTuple):
    """Python that changes a host array between two launches."""

    function: Callable[[], None]
    array: HostArray


def flattened(items: Iterable[Any]) -> Iterator[Any]:
    for item in items:
        yield from flattened(item) if isinstance(item, tuple) else (item,)


class Program:
    """Its buffers lie in the `room`, which other programs may use between its runs."""

    def __init__(self, gpu: Gpu, room: Room) -> None:
        self.gpu, self.room = gpu, room
        self.phases: tuple[list[Launch | Exchange], list[Launch | Exchange]] = [], []
        self.phase, self.label = MICRO_BATCH, ("", "")  # of the launches that are added next
        self.temporaries: list[Temporary] = []
        self.size = 0  # of its buffers, once they are placed
        self.seconds: defaultdict[Label, float] = defaultdict(float)
        self.rounding: set[str] = set()  # the layers that round the operands of their products
        self._buffers: dict[object, Buffer] = {}
        self._spread: dict[object, SpreadRows] = {}
        self._arrays: list[HostArray] = []
        self._rooms: list[Room] = []  # its own, and that of a program that it goes on from
        self._is_linked = False
        self._addresses: list[int] | None = None  # for which the graphs were recorded
        self._recorded: list[list[Owned | Exchange]] = []  # for each phase, its graphs and what comes between them

    def buffer(self, size: int, dtype: DTypeLike = np.float32) -> Buffer:
        """Its content is undefined until it is written."""
        self.temporaries.append(memory := Temporary(size * np.dtype(dtype).itemsize, 0))
        memory.room = self.room
        return Buffer(memory, dtype)

    def array(self, array: Array, written: bool = False) -> Buffer:
        """One of the host's. Kernels may change it only if it is asked for as `written`, at least once."""
        key = array.ctypes.data, array.nbytes
        if key not in self._buffers:
            self._buffers[key] = Buffer(HostArray(self.gpu, array), array.dtype)
        memory = self._buffers[key].memory
        assert isinstance(memory, HostArray)
        memory.written |= written
        return self._buffers[key]

    def constant(self, values: Any, dtype: DTypeLike = np.float32) -> Buffer:
        array = np.ascontiguousarray(values, dtype)
        key = array.dtype, array.tobytes()
        if key not in self._buffers:
            self._buffers[key] = Buffer(HostArray(self.gpu, array, constant=True), dtype)
        return self._buffers[key]

    def gradient(self, gradient: Any) -> tuple[Buffer, Buffer | None]:
        """Its values and, if it is sparse, the flags of its touched rows."""
        if isinstance(gradient, np.ndarray):
            return self.array(gradient, written=True), None
        if gradient not in self._spread:
            self._spread[gradient] = SpreadRows(self.gpu, gradient)
        rows = self._spread[gradient]
        return self.array(rows.values, written=True), self.array(rows.touched, written=True)

    def launch(self, kernel: Kernel | str, threads: int, *arguments: Any) -> None:
        """On at least so many threads, in whole blocks."""
        if threads:
            kernel = Kernel(kernel) if isinstance(kernel, str) else kernel
            self.phases[self.phase].append(Launch(kernel, -(-threads // THREADS), [*flattened(arguments)], self.label))

    def exchange(self, function: Callable[[], None], array: Buffer) -> None:
        assert isinstance(array.memory, HostArray)
        self.phases[self.phase].append(Exchange(function, array.memory))

    @property
    def launches(self) -> list[Launch]:
        return [step for phase in self.phases for step in phase if isinstance(step, Launch)]

    def place(self) -> None:
        """Buffers share memory if their lifetimes do not overlap. Nothing is carried from a micro-batch to the next."""
        launches, lives = self.launches, dict[Allocation, Lifetime]()
        own = set(self.temporaries)
        for at, launch in enumerate(launches):
            for memory in (item.memory for item in launch.arguments if isinstance(item, Buffer)):
                if isinstance(memory, Temporary) and memory in own:
                    first = lives[memory].first if memory in lives else at
                    lives[memory] = Lifetime(first, len(launches) if memory.permanent else at)
        self.temporaries = sorted((item for item in self.temporaries if item in lives), key=lambda item: -item.size)
        fit(self.temporaries, lives, {})
        self.size = max((item.offset + item.size for item in self.temporaries), default=0)

    def link(self, advice: str = "") -> None:
        """Takes its memory, and compiles what the cache lacks."""
        if self._is_linked:
            return
        with self.gpu.in_use():
            if switches.current().poison:  # each by itself, where a memory checker sees its bounds
                for item in self.temporaries:
                    item.room, item.offset = Room(self.gpu), 0
                    item.room.grow(item.size, "One micro-batch", advice)
            else:
                self.room.grow(self.size, "One micro-batch", advice)
            for launch in self.launches:
                loaded(self.gpu, launch.kernel)
                launch.arguments[:] = self._checked(launch)
        used = [item for launch in self.launches for item in launch.arguments if isinstance(item, Buffer)]
        memories = dict.fromkeys(item.memory for item in (*self._buffers.values(), *used))
        arrays = (memory for memory in memories if isinstance(memory, HostArray))
        self._arrays = sorted(arrays, key=lambda memory: isinstance(memory, Table))
        self._rooms = list(dict.fromkeys(memory.room for memory in memories if isinstance(memory, Temporary)))
        self._is_linked = True

    def _checked(self, launch: Launch) -> list[Buffer | int]:
        """Each argument as a buffer, or as its bits."""
        kinds, checked = compiled(launch.kernel).kinds, list[Buffer | int]()
        if len(kinds) != len(launch.arguments):
            raise TypeError(f"Kernel {launch.kernel.name} takes {len(kinds)} arguments, not {len(launch.arguments)}.")
        for kind, given in zip(kinds, launch.arguments, strict=True):
            if isinstance(given, Buffer) and f"*{given.dtype}" == ("*int64" if kind == "count" else kind):
                checked.append(given)
            elif given is None and kind.startswith("*"):
                checked.append(0)
            elif isinstance(given, int) and kind in ("int64", "count"):
                checked.append(self.constant(given, np.int64) if kind == "count" else given)
            elif isinstance(given, int | float) and kind in ("float32", "float64"):
                bits = np.array(given, kind).tobytes().ljust(8, b"\0")
                checked.append(struct.unpack("q", bits)[0])
            else:
                raise TypeError(
                    f"Kernel {launch.kernel.name}: {getattr(given, 'dtype', given)!r} was given for {kind}."
                )
        return checked

    def run(self, phases: Iterable[int], prefetches: bool = False, timed: bool = False) -> None:
        """The phases are queued without waiting for the GPU. It returns when the host's arrays are up to date."""
        with self.gpu.in_use():
            for rows in self._spread.values():
                rows.spread()
            for array in self._arrays:
                array.before_run(prefetches)
            self._record()
            try:
                for phase in phases:
                    if timed:
                        self._time(self.phases[phase])
                    else:
                        self._replay(self._recorded[phase])
            finally:
                for array in self._arrays:
                    array.after_run()
                self.gpu.wait()
                for rows in self._spread.values():
                    rows.collect()

    def _start(self, launch: Launch) -> None:
        words = np.array([item.address if isinstance(item, Buffer) else item for item in launch.arguments], np.int64)
        self.gpu.launch(loaded(self.gpu, launch.kernel), launch.blocks, words)

    def _record(self) -> None:
        """Again, if any memory has moved: a graph holds its kernels' arguments."""
        addresses = [room.address for room in self._rooms] + [array.address for array in self._arrays]
        if addresses != self._addresses:
            self._recorded = [list(self._graphs(phase)) for phase in self.phases]
            self._addresses = addresses

    def _graphs(self, steps: list[Launch | Exchange]) -> Iterator[Owned | Exchange]:
        for is_exchange, run in groupby(steps, lambda step: isinstance(step, Exchange)):
            own: list[Any] = list(run)
            yield from (
                own if is_exchange else [self.gpu.capture([functools.partial(self._start, each) for each in own])]
            )

    def _replay(self, steps: Iterable[Owned | Exchange]) -> None:
        for step in steps:
            if isinstance(step, Owned):
                self.gpu.replay(step)
            else:
                step.array.after_run()
                self.gpu.wait()
                step.function()
                step.array.before_run(prefetches=False)

    def _time(self, steps: list[Launch | Exchange]) -> None:
        launches, marks = [step for step in steps if isinstance(step, Launch)], [self.gpu.mark()]
        assert len(launches) == len(steps), "a profile has one rank"
        for launch in launches:
            self._start(launch)
            marks.append(self.gpu.mark())
        self.gpu.wait()
        for launch, (first, last) in zip(launches, pairwise(marks), strict=True):
            self.seconds[launch.label] += self.gpu.seconds_between(first, last)
