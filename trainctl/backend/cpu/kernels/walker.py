"""The loop that each thread runs: it calls the kernels of a linked program, and meets the other threads at barriers."""

from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils

from trainctl.backend.cpu.kernels.constants import (
    ABORTED,
    ARRIVED,
    BARRIER,
    CONDITION,
    GENERATION,
    HALT,
    INSTRUCTION,
    JUMP_IF,
    MUTEX,
    SLEEPERS,
)
from trainctl.backend.jit.pointers import INT32, WORD, Ints, call, call_llvm, inline, ints_at, primitive
from trainctl.backend.jit.target import host_target

# The system's functions travel as addresses, which differ from process to process. See `system.waiting_functions`.
_YIELD, _LOCK, _UNLOCK, _WAIT, _WAKE_ALL, _GET_TIME = range(6)
_ON_WINDOWS = host_target().is_windows
_NO_TIMEOUT = 0xFFFFFFFF
_SEEN, _NO_YIELD_UNTIL = range(2)
_SPINS, _HURRIED_SPINS = 2000, 20  # about 40 µs, and next to nothing
_SWITCH, _SLICE, _LONGEST_YIELDING, _LONGEST_PENALTY = 5_000, 700_000, 20_000_000, 100_000_000  # nanoseconds
_PENALTY = 20  # times what the slow yield lost
_FLUSH_SUBNORMALS = 0x8040  # MXCSR's flush-to-zero and denormals-are-zero bits
_words = types.CPointer(types.int64)

_read = primitive(types.int64, _words)(lambda builder, word: builder.load_atomic(word, "seq_cst", 8, typ=WORD))
_add = primitive(types.int64, _words, types.int64)(
    lambda builder, word, n: builder.atomic_rmw("add", word, n, "seq_cst")
)
_two_words = primitive(_words)(lambda builder: cgutils.alloca_once(builder, WORD, size=2))


@primitive(types.void)
def _pause(builder: Any) -> None:
    if host_target().is_x86:
        call_llvm(builder, "llvm.x86.sse2.pause", ir.VoidType())
    elif host_target().is_arm:  # most Arm cores do nothing at `yield`, while `isb` waits about as long as x86's pause
        call_llvm(builder, "llvm.aarch64.isb", ir.VoidType(), INT32(15))


@primitive(types.int64, types.int64, types.int64)
def _change_float_mode(builder: Any, kept: Any, added: Any) -> Any:
    """mode = mode & kept | added; returns the old mode. Subnormals are slow on x86 alone."""
    if not host_target().is_x86:
        return WORD(0)
    slot = cgutils.alloca_once(builder, INT32)
    call_llvm(builder, "llvm.x86.sse.stmxcsr", ir.VoidType(), builder.bitcast(slot, cgutils.voidptr_t))
    old = builder.zext(builder.load(slot), WORD)
    builder.store(builder.trunc(builder.or_(builder.and_(old, kept), added), INT32), slot)
    call_llvm(builder, "llvm.x86.sse.ldmxcsr", ir.VoidType(), builder.bitcast(slot, cgutils.voidptr_t))
    return old


@inline
def _is_over(shared: Ints, generation: int) -> bool:
    over: bool = _read(shared + GENERATION) != generation or _read(shared + ABORTED) != 0
    return over


@inline
def _now(library: Ints, clock: int) -> int:
    slots = _two_words()  # seconds and nanoseconds
    if _ON_WINDOWS:
        call(library[_GET_TIME], (slots,))
        slots[0], slots[1] = slots[0] // clock, slots[0] % clock * 1_000_000_000 // clock
    else:
        call(library[_GET_TIME], (clock, slots))
    nanoseconds: int = slots[0] * 1_000_000_000 + slots[1]
    return nanoseconds


@inline
def _meet(shared: Ints, library: Ints, clock: int, threads: int, rivals: Ints) -> None:
    """Spins, then yields, then sleeps until the last thread arrives. `rivals` is what this thread knows of its core.

    Yielding keeps an idle core awake, and waking one is slow. A yield that takes a while shows that another thread
    wants the core, so spinning is cut short. One that loses a whole time slice rules out yields for some time,
    since a sleeper gets its core back at once.
    """
    generation, mutex, condition = _read(shared + GENERATION), shared + MUTEX, shared + CONDITION
    if _add(shared + ARRIVED, 1) == threads - 1:
        shared[ARRIVED] = 0
        _add(shared + GENERATION, 1)
        if _read(shared + SLEEPERS):
            call(library[_LOCK], (mutex,))  # a sleeper that saw the old generation is waiting by now
            call(library[_UNLOCK], (mutex,))
            call(library[_WAKE_ALL], (condition,))
        return
    for _ in range(_HURRIED_SPINS if rivals[_SEEN] else _SPINS):
        if _is_over(shared, generation):
            return
        _pause()
    started = now = _now(library, clock)
    while now >= rivals[_NO_YIELD_UNTIL] and now - started < _LONGEST_YIELDING:
        if _is_over(shared, generation):
            return
        call(library[_YIELD], (0,))
        before, now = now, _now(library, clock)
        rivals[_SEEN] = now - before > _SWITCH
        if now - before > _SLICE:
            rivals[_NO_YIELD_UNTIL] = now + min(_PENALTY * (now - before), _LONGEST_PENALTY)
    call(library[_LOCK], (mutex,))
    _add(shared + SLEEPERS, 1)
    while not _is_over(shared, generation):
        call(library[_WAIT], (condition, mutex, _NO_TIMEOUT, 0))  # only Windows reads the last two
    _add(shared + SLEEPERS, -1)
    call(library[_UNLOCK], (mutex,))


def walk(library: Ints, clock: int, program: Ints, shared: Ints, threads: int, timed: int) -> None:
    """If `timed`, each instruction's time is added to its last word."""
    float_mode = _change_float_mode(-1, _FLUSH_SUBNORMALS)
    before = _now(library, clock) if timed else 0
    position, rivals = 0, _two_words()
    rivals[_SEEN] = rivals[_NO_YIELD_UNTIL] = 0
    while program[position] != HALT:
        instruction = program + position
        position += INSTRUCTION
        if instruction[0] == BARRIER:
            _meet(shared, library, clock, threads, rivals)
            if _read(shared + ABORTED):
                break
        elif instruction[0] == JUMP_IF:
            if ints_at(instruction[1])[0]:
                position = instruction[2]
        else:
            call(instruction[0], (instruction[1],))
        if timed:
            after = _now(library, clock)
            instruction[INSTRUCTION - 1] += after - before
            before = after
    _change_float_mode(0, float_mode)
