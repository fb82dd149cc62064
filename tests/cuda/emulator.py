"""A stand-in for NVIDIA's driver, which runs the PTX that it is given on the CPU.

It is stricter than a GPU. Work runs only when the host waits for it, new memory is full of NaN, an access outside an
allocation is a fault, and so is a warp whose threads part ways at an exchange. Each warp runs as far ahead of the
others as barriers let it, so a race shows as a result that changes when the order is `backwards`.
"""

import ctypes
import functools
import threading
import time
from collections import defaultdict
from ctypes import c_char_p, c_float, c_int, c_uint64

import llvmlite.binding as llvm
import numba
import numpy as np
from ptx_to_host import (
    BAD_ACCESSES,
    BALLOT,
    BARRIER,
    BLOCK,
    DONE,
    MACHINE,
    OFFERED,
    RESUME_AT,
    SHUFFLE,
    TAKEN,
    THREAD,
    Translation,
)

INVALID_VALUE, OUT_OF_MEMORY, NO_DEVICE, NO_CONTEXT, ILLEGAL_ADDRESS, ILLEGAL_INSTRUCTION = 1, 2, 100, 201, 700, 715
NOT_WHILE_CAPTURING, UNKNOWN = 900, 999
_RUN = ctypes.CFUNCTYPE(ctypes.c_int64, *[ctypes.c_int64] * 3)
_STREAM = 7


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
def _multiply(halves, floats):
    """A warp's TF32 product, as the PTX manual lays out m16n8k8. It truncates, as the tensor cores do."""
    for lane in range(32):
        for word in range(OFFERED, OFFERED + 6):
            halves[lane, 2 * word] &= 0xFFFFE000
    for lane in range(32):
        for place in range(4):
            row, column = lane // 4 + 8 * (place // 2), 2 * (lane % 4) + place % 2
            total = np.float64(floats[lane, 2 * (OFFERED + 6 + place)])
            for k in range(8):
                a = floats[4 * (row % 8) + k % 4, 2 * (OFFERED + row // 8 + 2 * (k // 4))]
                total += np.float64(a) * floats[4 * column + k % 4, 2 * (OFFERED + 4 + k // 4)]
            floats[lane, 2 * (TAKEN + place)] = total
            if abs(floats[lane, 2 * (TAKEN + place)]) > abs(total) and abs(total) < 3e38:
                halves[lane, 2 * (TAKEN + place)] -= 1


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
            _multiply(states.view(np.uint32), states.view(np.float32))


@numba.njit(cache=True)
def _run_blocks(run, blocks, states, shared, parameters, machine, backwards):
    warps = len(states) // 32
    for count in range(blocks):
        for at in range(len(shared)):
            shared[at] = 255
        for thread in range(len(states)):
            states[thread, RESUME_AT], states[thread, THREAD] = 0, thread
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


def _entry(parameters, needs_context=True, while_capturing=False):
    """`parameters` follow cuda.h: i for 32 bits, w for 64, s for a string."""

    def decorate(method):
        def exported(self):
            def guarded(*arguments):
                if needs_context and not getattr(self._current, "context", None):
                    return NO_CONTEXT
                if needs_context and self._captured is not None and not while_capturing:
                    return NOT_WHILE_CAPTURING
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

    def __init__(self, capability=(9, 0), version=12040, gpus=1, memory=1 << 30, has_managed_memory=True):
        self._attributes = {75: capability[0], 76: capability[1], 89: int(has_managed_memory)}
        self._version, self._gpus, self.free_memory = version, gpus, memory
        self._heap, self._shadow = np.empty(4 * memory, np.uint8), np.zeros(4 * memory, np.uint8)
        self._end, self._sizes, self._released = -self._heap.ctypes.data % 256 + 256, {}, defaultdict(list)
        self._current, self._kept, self._handles = threading.local(), [], {}
        self._queue, self._captured = [], None
        self.backwards, self.fault, self.errors = False, 0, []
        self.uploaded = self.waits = 0
        self.loaded = {}  # each kernel's PTX, by its symbol

    def _new_handle(self, out, item):
        self._handles[id(item)] = item
        _put(c_uint64, out, id(item))

    def _enqueue(self, stream, work):
        assert stream == _STREAM
        (self._queue if self._captured is None else self._captured).append(work)

    def _bytes(self, address, size):
        start = address - self._heap.ctypes.data
        assert start >= 0 and self._shadow[start : start + size].sum() == size, "outside any allocation"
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
        _put(c_uint64, out, _STREAM)

    @_entry("w")
    def cuStreamSynchronize(self, stream):
        queue, self._queue = self._queue, []
        self.waits += 1
        for work in queue:
            self.fault = self.fault or work() or 0
        return self.fault

    @_entry("ww")
    def cuMemGetInfo_v2(self, free, total):
        _put(c_uint64, free, self.free_memory)
        _put(c_uint64, total, len(self._heap) // 4)

    def _allocate(self, out, size):
        if not 0 < size <= self.free_memory:
            return OUT_OF_MEMORY if size else INVALID_VALUE
        span = 1 << (size + 255).bit_length()  # with a gap after it
        if not self._released[span]:
            self._released[span].append(self._end)
            self._end += span
        start = self._released[span].pop()
        assert start + span <= len(self._heap)
        self._heap[start : start + size], self._shadow[start : start + size] = 255, 1
        self._sizes[start], self.free_memory = (size, span), self.free_memory - size
        _put(c_uint64, out, self._heap.ctypes.data + start)

    @_entry("ww")
    def cuMemAlloc_v2(self, out, size):
        return self._allocate(out, size)

    @_entry("wwi")
    def cuMemAllocManaged(self, out, size, flags):
        assert flags == 1 and self._attributes[89]
        return self._allocate(out, size)

    @_entry("w")
    def cuMemFree_v2(self, address):
        size, span = self._sizes.pop(start := address - self._heap.ctypes.data)
        self._shadow[start : start + size], self.free_memory = 0, self.free_memory + size
        self._released[span].append(start)

    @_entry("wwiw")
    def cuMemPrefetchAsync(self, address, size, device, stream):
        self._bytes(address, size)

    @_entry("wwww")
    def cuMemcpyHtoDAsync_v2(self, address, host, size, stream):
        staged = np.frombuffer(ctypes.string_at(host, size), np.uint8)  # as the driver does with pageable memory
        self.uploaded += size
        self._enqueue(stream, lambda: np.copyto(self._bytes(address, size), staged))

    @_entry("wwww")
    def cuMemcpyDtoHAsync_v2(self, host, address, size, stream):
        target = np.frombuffer((ctypes.c_char * size).from_address(host), np.uint8)
        self._enqueue(stream, lambda: np.copyto(target, self._bytes(address, size)))

    @_entry("ws")
    def cuModuleLoadData(self, out, ptx):
        self._new_handle(out, ptx.decode())

    @_entry("wws")
    def cuModuleGetFunction(self, out, module, symbol):
        ptx = self.loaded[symbol.decode()] = self._handles[module]
        self._new_handle(out, _translated(ptx, symbol.decode()))

    @_entry("wiiiiiiiwww", while_capturing=True)
    def cuLaunchKernel(self, function, blocks, down, deep, threads, high, far, more_shared, stream, pointers, extra):
        kernel = self._handles[function]
        assert blocks > 0 and threads <= kernel.most_threads and threads % 32 == 0
        assert (down, deep, high, far, more_shared, extra) == (1, 1, 1, 1, 0, 0)
        parameters = np.zeros(len(kernel.parameter_sizes), np.int64)
        for index, size in enumerate(kernel.parameter_sizes):
            ctypes.memmove(parameters[index:].ctypes.data, c_uint64.from_address(pointers + 8 * index).value, size)
        assert parameters.nbytes <= 4096

        def work():
            states, machine = np.zeros((threads, kernel.words), np.int64), np.zeros(MACHINE + 1, np.int64)
            shared = np.empty(kernel.shared_size, np.uint8)
            memory = shared.ctypes.data, len(shared), self._heap.ctypes.data, len(self._heap), self._shadow.ctypes.data
            machine[: len(memory)] = memory
            return _run_blocks(kernel.run, blocks, states, shared, parameters.ctypes.data, machine, self.backwards)

        self._enqueue(stream, work)

    @_entry("wi")
    def cuStreamBeginCapture_v2(self, stream, mode):
        self._captured = []

    @_entry("ww", while_capturing=True)
    def cuStreamEndCapture(self, stream, out):
        self._new_handle(out, self._captured)
        self._captured = None

    @_entry("www")
    def cuGraphInstantiateWithFlags(self, out, graph, flags):
        self._new_handle(out, list(self._handles[graph]))

    @_entry("ww")
    def cuGraphLaunch(self, graph, stream):
        for work in self._handles[graph]:
            self._enqueue(stream, work)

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

    @_entry("ww")
    def cuEventRecord(self, event, stream):
        self._enqueue(stream, lambda: self._handles[event].append(time.perf_counter()))

    @_entry("www")
    def cuEventElapsedTime(self, out, first, last):
        _put(c_float, out, 1000 * (self._handles[last][-1] - self._handles[first][-1]))
