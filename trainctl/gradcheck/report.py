"""Runs cases, and gathers their verdicts."""

import zlib
from collections.abc import Callable, Sequence
from typing import Literal, TypedDict

import numpy as np

from trainctl.core.settings.base import GradReq
from trainctl.gradcheck.case import Case
from trainctl.gradcheck.comparison import Comparison
from trainctl.gradcheck.differences import DIRECTIONS
from trainctl.gradcheck.point import draw_point

ModeName = Literal["train", "eval"]
_POINTS = 4
_NEAR_MISS = 10  # tolerances


class Check(TypedDict):
    name: str
    operator: str
    mode: ModeName
    grad_req: GradReq
    max_error: float
    tolerance: float
    worst: str  # what has that error
    sampled: bool
    passed: bool


class Report(TypedDict):
    passed: bool
    checks: list[Check]
    notes: list[str]


def check_cases(
    cases: Sequence[Case],
    modes: Sequence[ModeName] = ("train", "eval"),
    seed: int = 0,
    progress: Callable[[str, float], None] = lambda name, done: None,
) -> Report:
    checks: list[Check] = []
    notes: list[str] = []
    for number, case in enumerate(cases):
        progress(case.name, number / len(cases))
        with np.errstate(all="ignore"):  # a NaN or an overflow is reported as a failed check
            checks += _check_case(case, modes, seed, notes)
    if sampled := {check["name"] for check in checks if check["sampled"]}:
        notes.append(
            f"In {len(sampled)} of {len(cases)} cases, large tensors are sampled: differences were taken at some of "
            f"their elements, and along {DIRECTIONS} random directions through all of them."
        )
    return Report(passed=all(check["passed"] for check in checks), checks=checks, notes=list(dict.fromkeys(notes)))


def _check_case(case: Case, modes: Sequence[ModeName], seed: int, notes: list[str]) -> list[Check]:
    """A fault shows at every point. Rounding that tips a kink, or that a cancelling sum magnifies, shows at few."""
    random = np.random.default_rng([seed, zlib.crc32(case.name.encode())])
    for attempt in range(1, _POINTS + 1):
        comparison = Comparison(case, draw_point(case, random))
        checks = [check for mode in modes for check in _checks(case, comparison, mode)]
        worst = max(check["max_error"] for check in checks)
        if worst <= case.tolerance:
            if attempt > 1:
                notes.append(f"{case.name} passed at random point {attempt}; before, rounding could explain the error.")
            break
        if worst > _NEAR_MISS * case.tolerance and not any(t.reference.is_near_kink() for t in comparison.truths):
            break
    if any(truth.reference.couples_examples for truth in comparison.truths):
        notes.append("Where a layer uses the batch's statistics, micro-batches are compared in eval mode only.")
    slopes = [slopes.values for truth in comparison.truths for slopes in truth.slopes.values()]
    if skipped := sum(int(np.isnan(values).sum()) for values in slopes):
        notes.append(f"{case.name}: {skipped:,} of {sum(map(len, slopes)):,} differences had no smooth side to take.")
    return checks


def _checks(case: Case, comparison: Comparison, mode: ModeName) -> list[Check]:
    errors = comparison.worst_errors(train=mode == "train")
    sampled = any(len(slopes.directions) for truth in comparison.truths for slopes in truth.slopes.values())
    return [
        Check(
            name=case.name,
            operator=case.operator,
            mode=mode,
            grad_req=request,
            max_error=error,
            tolerance=case.tolerance,
            worst=what,
            sampled=sampled,
            passed=error <= case.tolerance,
        )
        for request, (what, error) in errors.items()
    ]
