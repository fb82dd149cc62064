"""A stand-in for NVIDIA's driver, which runs the PTX that it is given on the CPU.

It is stricter than a GPU. Work runs only when the host waits for it, new memory is full of NaN, an access outside an
allocation is a fault, and so is a warp whose threads part ways at an exchange. Each warp runs as far ahead of the
others as barriers let it, so a race shows as a result that changes when the order is `backwards`. If it
`checks_order`, so is a byte that one launch of a graph writes and another touches, unless one waits for the other.
"""

import ctypes
import functools
import struct
import threading
import time
from collections import defaultdict
from ctypes import c_char_p, c_float, c_int, c_uint64

import llvmlite.binding as llvm
import numba
import numpy as np
from ptx_to_host import (
    ALLOCATED,
    BAD_ACCESSES,
    BALLOT,
    BARRIER,
    BLOCK,
    BLOCK_SIZE,
    DONE,
    MACHINE,
    MULTIPLY,
    OFFERED,
    RESUME_AT,
    SHUFFLE,
    TAKEN,
    THREAD,
    WRITTEN,
    Translation,
)

INVALID_VALUE, OUT_OF_MEMORY, NO_DEVICE, NO_CONTEXT, ILLEGAL_ADDRESS, ILLEGAL_INSTRUCTION = 1, 2, 100, 201, 700, 715
UNORDERED, UNKNOWN = 998, 999
_RUN = ctypes.CFUNCTYPE(ctypes.c_int64, *[ctypes.c_int64] * 3)


@functools.cache
def _translated(ptx, symbol):
    llvm.initialize_native_target()
    llvm.initialize_native_asmprinter()
    translation = Translation(ptx, symbol)
    machine = llvm.Target.from_triple(llvm.get_process_triple()).create_target_machine(
        llvm.get_host_cpu_name(), opt=1, jit=True
    )
    translation.engine = llvm.create_mcjit_compiler(llvm.parse_assembly(translation.source), machine)
    translation.run = _RUN(translation.engine.get_function_address("run"))
    return translation


@numba.njit(cache=True)
def _multiply(words, floats, in_bfloat16):
    """A warp's product, as the PTX manual lays out m16n8k8 and m16n8k16. It truncates, as the tensor cores do."""
    bits = np.zeros((2, 32, 6), np.uint32)  # of the factors in each half of a word
    for lane in range(32):
        for at in range(6):
            word = words[lane, 2 * (OFFERED + at)]
            bits[0, lane, at] = word & (0xFFFF0000 if in_bfloat16 else 0xFFFFE000)
            bits[1, lane, at] = word << 16 & 0xFFFF0000
    factors = bits.view(np.float32)
    for lane in range(32):
        for place in range(4):
            row, column = lane // 4 + 8 * (place // 2), 2 * (lane % 4) + place % 2
            total = np.float64(floats[lane, 2 * (OFFERED + 6 + place)])
            for half in range(1 + in_bfloat16):
                for k in range(8):
                    a = factors[half, 4 * (row % 8) + k % 4, row // 8 + 2 * (k // 4)]
                    total += np.float64(a) * factors[half, 4 * column + k % 4, 4 + k // 4]
            floats[lane, 2 * (TAKEN + place)] = total
            if abs(floats[lane, 2 * (TAKEN + place)]) > abs(total) and abs(total) < 3e38:
                words[lane, 2 * (TAKEN + place)] -= 1


@numba.njit(cache=True)
def _run_warp(run, states, parameters, machine, backwards):
    """Up to a barrier or the end, and says which. Returns -1 if its threads part ways."""
    while True:
        reason = place = -1
        for turn in range(32):
            lane = 31 - turn if backwards else turn
            own = run(states.ctypes.data + lane * states.strides[0], parameters, machine)
            if turn and (own != reason or (own != DONE and states[lane, RESUME_AT] != place)):
                return -1
            reason, place = own, states[lane, RESUME_AT]
        if reason <= BARRIER:
            return reason
        if reason == SHUFFLE:
            for lane in range(32):
                states[lane, TAKEN] = states[states[lane, OFFERED + 1] & 31, OFFERED]
        elif reason == BALLOT:
            found = 0
            for lane in range(32):
                found |= (states[lane, OFFERED] & 1) << lane
            for lane in range(32):
                states[lane, TAKEN] = found
        else:
            _multiply(states.view(np.uint32), states.view(np.float32), reason != MULTIPLY)


@numba.njit(cache=True)
def _run_blocks(run, blocks, states, shared, parameters, machine, backwards):
    warps = len(states) // 32
    for count in range(blocks):
        for at in range(len(shared)):
            shared[at] = 255
        for thread in range(len(states)):
            states[thread, RESUME_AT], states[thread, THREAD], states[thread, BLOCK_SIZE] = 0, thread, len(states)
            states[thread, BLOCK] = blocks - 1 - count if backwards else count
        reason = BARRIER
        while reason == BARRIER:
            for turn in range(warps):
                first = 32 * (warps - 1 - turn if backwards else turn)
                own = _run_warp(run, states[first : first + 32], parameters, machine.ctypes.data, backwards)
                if machine[BAD_ACCESSES]:
                    return ILLEGAL_ADDRESS
                if own < 0 or (turn and own != reason):
                    return ILLEGAL_INSTRUCTION
                reason = own
    return 0


class _Untyped(ctypes._CFuncPtr):
    """As a library's function is, before it is given `argtypes`."""

    _flags_, _restype_ = ctypes._FUNCFLAG_CDECL, c_int


def _put(kind, address, value):
    kind.from_address(address).value = value


def _entry(parameters, needs_context=True):
    """`parameters` follow cuda.h: i for 32 bits, w for 64, s for a string."""

    def decorate(method):
        def exported(self):
            def guarded(*arguments):
                if needs_context and not getattr(self._current, "context", None):
                    return NO_CONTEXT
                try:
                    return (needs_context and self.fault) or method(self, *arguments) or 0
                except Exception as error:
                    self.errors.append(error)
                    return UNKNOWN

            kinds = [{"i": c_int, "w": c_uint64, "s": c_char_p}[letter] for letter in parameters]
            self._kept.append(callback := ctypes.CFUNCTYPE(c_int, *kinds)(guarded))
            return ctypes.cast(callback, _Untyped)

        return functools.cached_property(exported)

    return decorate


class Emulator:
    """In place of the library. The arguments describe the GPU and the driver that it pretends to be."""

    def __init__(self, capability=(9, 0), version=12040, gpus=1, memory=1 << 30):
        self._attributes = {75: capability[0], 76: capability[1]}
        self._version, self._gpus, self.free_memory = version, gpus, memory
        self._heap, self._shadow = np.empty(4 * memory, np.uint8), np.zeros(4 * memory, np.uint8)
        self._end, self._sizes, self._released = -self._heap.ctypes.data % 256 + 256, {}, defaultdict(list)
        self._current, self._kept, self._handles = threading.local(), [], {}
        self._queues, self.checks_order = [], False  # for each stream, from 1
        self.before_waiting = lambda stream: None
        self.backwards, self.fault, self.errors = False, 0, []
        self.moved = self.waits = self.launches = 0
        self.loaded = {}  # each kernel's PTX, by its symbol

    def _new_handle(self, out, item):
        self._handles[id(item)] = item
        _put(c_uint64, out, id(item))

    def _enqueue(self, stream, work):
        assert stream > 0
        self._queues[stream - 1].append(work)

    def _bytes(self, address, size):
        start = address - self._heap.ctypes.data
        assert start >= 0 and self._shadow[start : start + size].all(), "outside any allocation"
        return self._heap[start : start + size]

    @_entry("i", needs_context=False)
    def cuInit(self, flags):
        return 0 if self._gpus else NO_DEVICE

    @_entry("w", needs_context=False)
    def cuDriverGetVersion(self, out):
        _put(c_int, out, self._version)

    @_entry("iw", needs_context=False)
    def cuGetErrorString(self, code, out):
        self._kept.append(text := ctypes.create_string_buffer(f"emulated {self.errors[-1:] or ''}".encode()))
        _put(c_uint64, out, ctypes.addressof(text))

    @_entry("w", needs_context=False)
    def cuDeviceGetCount(self, out):
        _put(c_int, out, self._gpus)

    @_entry("wi", needs_context=False)
    def cuDeviceGet(self, out, index):
        _put(c_int, out, index)

    @_entry("wii", needs_context=False)
    def cuDeviceGetName(self, out, size, device):
        (ctypes.c_char * size).from_address(out).value = b"Emulator"

    @_entry("wii", needs_context=False)
    def cuDeviceGetAttribute(self, out, attribute, device):
        _put(c_int, out, self._attributes[attribute])

    @_entry("wi", needs_context=False)
    def cuDevicePrimaryCtxRetain(self, out, device):
        _put(c_uint64, out, 1 + device)

    @_entry("w", needs_context=False)
    def cuCtxSetCurrent(self, context):
        self._current.context = context

    @_entry("wi")
    def cuStreamCreate(self, out, flags):
        self._queues.append([])
        _put(c_uint64, out, len(self._queues))

    @_entry("w")
    def cuStreamSynchronize(self, stream):
        self.before_waiting(stream)
        queue, self._queues[stream - 1] = self._queues[stream - 1], []
        self.waits += 1
        for work in queue:
            self.fault = self.fault or work() or 0
        return self.fault

    @_entry("ww")
    def cuMemGetInfo_v2(self, free, total):
        _put(c_uint64, free, self.free_memory)
        _put(c_uint64, total, len(self._heap) // 4)

    @_entry("ww")
    def cuMemAlloc_v2(self, out, size):
        if not 0 < size <= self.free_memory:
            return OUT_OF_MEMORY if size else INVALID_VALUE
        span = 1 << (size + 255).bit_length()  # with a gap after it
        if not self._released[span]:
            self._released[span].append(self._end)
            self._end += span
        start = self._released[span].pop()
        assert start + span <= len(self._heap)
        self._heap[start : start + size], self._shadow[start : start + size] = 255, ALLOCATED
        self._sizes[start], self.free_memory = (size, span), self.free_memory - size
        _put(c_uint64, out, self._heap.ctypes.data + start)

    @_entry("w")
    def cuMemFree_v2(self, address):
        size, span = self._sizes.pop(start := address - self._heap.ctypes.data)
        self._shadow[start : start + size], self.free_memory = 0, self.free_memory + size
        self._released[span].append(start)

    @_entry("wiww")
    def cuMemsetD8Async(self, address, value, size, stream):
        self._enqueue(stream, lambda: self._bytes(address, size).fill(value))

    @_entry("wwww")
    def cuMemcpyHtoDAsync_v2(self, address, host, size, stream):
        staged = np.frombuffer(ctypes.string_at(host, size), np.uint8)  # as the driver does with pageable memory
        self.moved += size
        self._enqueue(stream, lambda: np.copyto(self._bytes(address, size), staged))

    @_entry("wwww")
    def cuMemcpyDtoHAsync_v2(self, host, address, size, stream):
        target = np.frombuffer((ctypes.c_char * size).from_address(host), np.uint8)
        self.moved += size
        self._enqueue(stream, lambda: np.copyto(target, self._bytes(address, size)))

    @_entry("ws")
    def cuModuleLoadData(self, out, ptx):
        self._new_handle(out, ptx.decode())

    @_entry("wws")
    def cuModuleGetFunction(self, out, module, symbol):
        ptx = self.loaded[symbol.decode()] = self._handles[module]
        self._new_handle(out, _translated(ptx, symbol.decode()))

    @_entry("wii")
    def cuFuncSetAttribute(self, function, attribute, value):
        assert attribute == 8 and value <= 99 << 10
        self._handles[function].most_shared = value

    @_entry("wi")
    def cuGraphCreate(self, out, flags):
        self._new_handle(out, [])

    def _add_node(self, out, graph, earlier, count, work):
        """A node's handle is its number, from 1. With its work goes the set of those that it waits for."""
        nodes, awaited = self._handles[graph], set()
        for handle in (c_uint64 * count).from_address(earlier) if count else ():
            awaited |= {handle - 1, *nodes[handle - 1][1]}
        nodes.append((work, awaited))
        _put(c_uint64, out, len(nodes))

    @_entry("wwwww")
    def cuGraphAddKernelNode_v2(self, out, graph, earlier, count, settings):
        function, *sizes, pointers, extra, library_kernel, context = struct.unpack(
            "Q7I4Q", ctypes.string_at(settings, 72)
        )
        kernel, (blocks, down, deep, threads, high, far, more_shared) = self._handles[function], sizes
        assert blocks > 0 and threads <= kernel.most_threads and threads % 32 == 0
        assert (down, deep, high, far, extra, library_kernel, context) == (1, 1, 1, 1, 0, 0, 0)
        assert more_shared <= getattr(kernel, "most_shared", 0)
        parameters = np.zeros(len(kernel.parameter_sizes), np.int64)
        for index, size in enumerate(kernel.parameter_sizes):
            ctypes.memmove(parameters[index:].ctypes.data, c_uint64.from_address(pointers + 8 * index).value, size)
        assert parameters.nbytes <= 4096

        def work():
            states, machine = np.zeros((threads, kernel.words), np.int64), np.zeros(MACHINE + 1, np.int64)
            shared = np.empty(kernel.shared_size + more_shared, np.uint8)
            memory = shared.ctypes.data, len(shared), self._heap.ctypes.data, len(self._heap), self._shadow.ctypes.data
            machine[: len(memory)] = memory
            return _run_blocks(kernel.run, blocks, states, shared, parameters.ctypes.data, machine, self.backwards)

        self._add_node(out, graph, earlier, count, work)

    @_entry("wwwww")
    def cuGraphAddEventRecordNode(self, out, graph, earlier, count, event):
        self._add_node(out, graph, earlier, count, lambda: self._handles[event].append(time.perf_counter()))

    @_entry("www")
    def cuGraphInstantiateWithFlags(self, out, graph, flags):
        self._new_handle(out, list(self._handles[graph]))

    @_entry("ww")
    def cuGraphLaunch(self, graph, stream):
        self.launches += len(self._handles[graph])
        if self.checks_order:
            return self._enqueue(stream, functools.partial(self._run_checked, self._handles[graph]))
        for work, _ in self._handles[graph]:
            self._enqueue(stream, work)

    def _touched(self):
        """The last bytes of the accesses since the last call, and of those that wrote."""
        shadow = self._shadow[: self._end]
        found = np.flatnonzero(shadow > ALLOCATED)
        written = found[shadow[found] & WRITTEN > 0]
        shadow[found] = ALLOCATED
        return set(found.tolist()), set(written.tolist())

    def _run_checked(self, nodes):
        self._touched()
        uses = []
        for work, awaited in nodes:
            if fault := work():
                return fault
            touched, written = self._touched()
            for place, (theirs, their_written) in enumerate(uses):
                if place not in awaited and (written & theirs or touched & their_written):
                    return UNORDERED
            uses.append((touched, written))

    def _destroy(self, handle):
        del self._handles[handle]

    cuGraphDestroy, cuGraphExecDestroy, cuEventDestroy_v2 = (
        _entry("w")(_destroy),
        _entry("w")(_destroy),
        _entry("w")(_destroy),
    )

    @_entry("wi")
    def cuEventCreate(self, out, flags):
        self._new_handle(out, [])

    @_entry("www")
    def cuEventElapsedTime(self, out, first, last):
        _put(c_float, out, 1000 * (self._handles[last][-1] - self._handles[first][-1]))
