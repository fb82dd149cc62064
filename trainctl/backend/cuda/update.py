"""Measure the gradients, decide whether the window makes an update, and apply the rule, all without the host."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from trainctl.backend.cpu.kernels import constants
from trainctl.backend.cpu.update.update import settings_table
from trainctl.backend.cuda.arguments import THREADS, UPDATE_CHUNK
from trainctl.backend.cuda.driver import Gpu
from trainctl.backend.cuda.loader import Kernel
from trainctl.backend.cuda.memory import Buffer, HostArray, Room, Table
from trainctl.backend.cuda.program import UPDATE, Program
from trainctl.backend.interface import OptimizerState, UpdateSettings, Verdict
from trainctl.backend.scores import Scores
from trainctl.backend.tensor import clear
from trainctl.core.arrays import Array

Runner = Callable[[int, Callable[[], bool], bool], None]  # of so many windows, until it is stopped, timed or not


class Update:
    """Of the parameters with these `states`. `backend.interface` describes the public methods."""

    def __init__(self, gpu: Gpu, settings: UpdateSettings, states: Sequence[OptimizerState]) -> None:
        self._gpu, self._settings, self._states = gpu, settings, states
        self._verdict, self._limits = np.zeros(constants.VERDICT, np.int64), np.zeros(2, np.int64)
        self._numbers = np.zeros((len(states), 3))  # each one's lr_mult, wd_mult and count of updates
        self._rates = HostArray(gpu)
        self._blocks = [-(-state.parameter.size // UPDATE_CHUNK) for state in states]
        self._squares = np.zeros(sum(self._blocks))  # of each block's gradients
        self._stop_requested = self._stopped = False

    def goes_on(self, program: Program) -> Buffer:
        """Zero once enough updates are made, or one has diverged. The windows that are still queued then do nothing."""
        return program.array(self._verdict, written=True)[constants.GO_ON :]

    def alone(self, threads: int) -> "Update":
        program = Program(self._gpu, Room(self._gpu))

        def run(*_: object) -> None:
            program.link()
            program.run([UPDATE])

        self.lower(program, None, run)
        program.place()
        return self

    def lower(self, program: Program, scores: Scores | None, runner: Runner) -> None:
        """The number of targets comes from `scores`; without them, from `run`."""
        self._run, program.phase = runner, UPDATE
        size = len(scores.of_thread(0).sums) if scores else constants.WINDOW_SUMS
        self._window, self.epoch_sums = np.zeros(size), np.zeros(size)
        verdict, window, epoch_sums, squares = (
            program.array(array, written=True)
            for array in (self._verdict, self._window, self.epoch_sums, self._squares)
        )
        members = self._members(program), len(self._states)
        threads, factor = len(self._squares) * THREADS, program.buffer(1, np.float64)
        settings = program.constant(settings_table(self._settings), np.float64)

        program.label = ("optimizer", "summing")
        program.launch("optimizers.measure", threads, squares, *members, self.goes_on(program))
        program.label = ("optimizer", "update")
        sums = program.array(scores.of_thread(0).sums, written=True) if scores else None
        judged = window, sums, size, epoch_sums, squares, len(self._squares), settings, program.array(self._limits)
        program.launch("optimizers.judge", THREADS, verdict, factor, *judged)
        numbers = factor, Buffer(self._rates, np.float64), settings, program.array(self._numbers)
        kernel = Kernel("optimizers.apply", (self._settings.rule,))
        program.launch(kernel, threads, verdict, *members, *numbers, int(self._settings.lazy))
        for state in self._states:
            if touched := program.gradient(state.parameter.gradients[0])[1]:
                program.launch("optimizers.untouch", state.parameter.shape[0], touched, state.parameter.shape[0])

    def _members(self, program: Program) -> Buffer:
        """A row for each parameter, as `arguments` describes it."""
        entries: list[Any] = []
        for state, first_block in zip(self._states, np.cumsum([0, *self._blocks]).tolist(), strict=False):
            parameter = state.parameter
            weights, *states = (program.array(array, written=True) for array in (parameter.storage, *state.states))
            gradient, touched = program.gradient(parameter.gradients[0])
            entries += weights, gradient, *[*states, 0, 0][:2], touched or 0
            entries += first_block, parameter.size, parameter.size // parameter.shape[0]
        return Buffer(Table(self._gpu, entries), np.int64)

    def request_stop(self) -> None:
        self._stop_requested = True

    def _is_stopped(self) -> bool:
        self._stopped = self._stop_requested
        return self._stopped

    def run(self, rates: Array, max_windows: int, targets: float = 0, timed: bool = False) -> None:
        self._verdict[:], self._stopped = 0, False
        self._verdict[constants.GO_ON] = 1
        self._rates.point_at(np.ascontiguousarray(rates, np.float64))
        self._limits[:] = max_windows, len(rates)
        self._window[constants.TARGETS] = targets
        for numbers, state in zip(self._numbers, self._states, strict=True):
            numbers[:] = state.parameter.lr_mult, state.parameter.wd_mult, state.count
        self._run(max_windows, self._is_stopped, timed)

    @property
    def verdict(self) -> Verdict:
        fields = [constants.WINDOWS, constants.UPDATES, constants.DIVERGED, constants.OVERFLOWED]
        windows, updates, diverged, overflowed = self._verdict[fields].tolist()
        return Verdict(windows, updates, self._stopped, bool(diverged), bool(overflowed))

    def abandon_window(self) -> tuple[bool, list[str]]:
        for state in self._states:
            clear(state.parameter.gradients[0])
        squares = np.split(self._squares, np.cumsum(self._blocks, dtype=np.int64))
        affected = [state.name for state, own in zip(self._states, squares, strict=False) if not np.isfinite(own.sum())]
        return math.isfinite(self._window[constants.LOSS]), affected
