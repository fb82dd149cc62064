"""Each target's loss and gradient, with a warp for each target.

`outcomes` gets the class guessed (−1 for no target) and the loss. `guesses` gets a guess, a label and a rank for each
answer, which `scores` then counts.
"""

import math

from numba import float32

from trainctl.backend.cuda.arguments import MAE, MSE, PLAIN_SUM, WARP, Floats, Ints, Single, Targets
from trainctl.backend.cuda.jit import inline
from trainctl.backend.cuda.kernels.singles import LOWEST, ONE, ZERO, exp, fma, sigmoid, softplus
from trainctl.backend.cuda.kernels.threads import example_of, lane, warp, warp_argmax, warp_sum
from trainctl.backend.jit.pointers import given
from trainctl.core.examples import NO_TARGET


@inline
def weights_of(targets: Targets, row: int) -> tuple[float, float]:
    """How much a target counts in the scores, and the factor of its gradient."""
    if not given(targets.weights):
        return 1.0, 1.0
    own = targets.weights + 2 * example_of(targets.rows, row)[0]
    return 1.0 * own[0], 1.0 * own[1]


@inline
def _note(outcomes: Floats, targets: Targets, guess: int, counts: bool, loss: float, log_loss: float) -> None:
    if lane() == 0:
        outcomes[2 * warp()], outcomes[2 * warp() + 1] = guess, loss
        figures = targets.figures + 3 * warp()
        figures[0], figures[1], figures[2] = counts, loss, log_loss


@inline
def _leave_out(dz: Floats, outcomes: Floats, targets: Targets, guess: int) -> None:
    for j in range(lane(), targets.width, WARP):
        dz[warp() * targets.width + j] = ZERO
    _note(outcomes, targets, guess, False, 0.0, 0.0)


@inline
def _note_guess(guesses: Ints, answer: int, guess: int, label: int, rank: int) -> None:
    guesses[3 * answer], guesses[3 * answer + 1], guesses[3 * answer + 2] = guess, label, rank


@inline
def _ranked(z: Floats, width: int, label: int) -> tuple[Single, int, int]:
    """The largest score, its class, and how many classes come before the label's. A tie goes to the first."""
    best, place, ahead, own = LOWEST, lane(), 0, z[max(label, 0)]
    for j in range(lane(), width, WARP):
        if z[j] > best:
            best, place = z[j], j
        ahead += z[j] > own or (z[j] == own and j < label)
    best, place = warp_argmax(best, place)
    return best, place, warp_sum(ahead)


def softmax(
    dz: Floats, outcomes: Floats, targets: Targets, guesses: Ints, labels: Ints, smoothing: float, class_weights: Floats
) -> None:
    row = warp()
    if row >= targets.rows.total:
        return
    width, label, z = targets.width, labels[row], targets.z + row * targets.width
    highest, guess, rank = _ranked(z, width, label)
    if lane() == 0:
        _note_guess(guesses, row, guess, label, rank if label >= 0 else -1)
    if label < 0:
        guess = -1 if label == NO_TARGET else guess
        _leave_out(dz, outcomes, targets, guess)
        return
    total, below = ZERO, ZERO
    for j in range(lane(), width, WARP):
        total += exp(z[j] - highest)
        below += highest - z[j] if smoothing else ZERO
    total, below = warp_sum(total), warp_sum(below)
    class_weight = class_weights[label] if given(class_weights) else 1.0
    weight = class_weight * weights_of(targets, row)[1]
    share, spread, own = (
        float32(weight / total),
        float32(-weight * smoothing / width),
        float32(weight * (1 - smoothing)),
    )
    for j in range(lane(), width, WARP):
        dz[row * width + j] = fma(exp(z[j] - highest), share, spread) - (own if j == label else ZERO)
    log_total, own_gap = math.log(1.0 * total), 1.0 * highest - z[label]
    loss = class_weight * (log_total + (1 - smoothing) * own_gap + smoothing * below / width)
    _note(outcomes, targets, guess, True, loss, log_total + own_gap)


def logistic(dz: Floats, outcomes: Floats, targets: Targets, guesses: Ints, labels: Ints, answers: Floats) -> None:
    """Takes `answers`, one for each output, or class `labels`: 0 or 1 for a single output, else the one that is 1."""
    row = warp()
    if row >= targets.rows.total:
        return
    width, start = targets.width, row * targets.width
    z, label = targets.z + start, labels[row] if given(labels) else NO_TARGET if math.isnan(answers[start]) else 0
    _, guess, rank = _ranked(z, width, min(label, width - 1))
    if width == 1:
        guess = int(z[0] > ZERO)
        rank = int(guess != label)
    if given(answers):
        for j in range(lane(), width, WARP):
            _note_guess(guesses, start + j, int(z[j] > ZERO), label or int(answers[start + j] >= 0.5), -1)
    elif lane() == 0:
        _note_guess(guesses, row, guess, label, rank if label >= 0 else -1)
    if label < 0:
        guess = -1 if label == NO_TARGET else guess
        _leave_out(dz, outcomes, targets, guess)
        return
    total, hot, share = ZERO, label - 1 if width == 1 else label, float32(weights_of(targets, row)[1] / width)
    for j in range(lane(), width, WARP):
        truth = answers[start + j] if given(answers) else ONE if j == hot else ZERO
        total += softplus(z[j]) - z[j] * truth
        dz[start + j] = (sigmoid(z[j]) - truth) * share
    loss = warp_sum(total) / width
    _note(outcomes, targets, guess, True, loss, loss)


@inline
def _penalty(kind: int, error: float, delta: float) -> tuple[float, float]:
    """An output's loss and slope."""
    if kind == PLAIN_SUM:
        return error, 1.0
    if kind == MSE:
        return error * error, 2 * error
    if kind == MAE:
        return abs(error), 1.0 * (error > 0) - (error < 0)
    if abs(error) <= delta:
        return 0.5 * error * error, error
    return delta * (abs(error) - 0.5 * delta), delta if error > 0 else -delta


def regression(dz: Floats, outcomes: Floats, targets: Targets, answers: Floats, kind: int, delta: float) -> None:
    """The mean of a penalty over the outputs. Or, without `answers`, their plain sum."""
    row = warp()
    if row >= targets.rows.total:
        return
    start, share = row * targets.width, 1 / targets.width if given(answers) else 1.0
    if given(answers) and math.isnan(answers[start]):
        _leave_out(dz, outcomes, targets, -1)
        return
    total, factor = 0.0, weights_of(targets, row)[1] * share
    for at in range(start + lane(), start + targets.width, WARP):
        loss, slope = _penalty(kind, 1.0 * targets.z[at] - (answers[at] if given(answers) else 0.0), delta)
        total += loss
        dz[at] = slope * factor
    _note(outcomes, targets, 0, True, warp_sum(total) * share, 0.0)


def formula(
    dz: Floats, outcomes: Floats, targets: Targets, answers: Floats, losses: Floats, slopes: Floats, levels: int
) -> None:
    """The mean of each output's loss, which is already worked out with its slope. `levels` outputs share an answer."""
    row = warp()
    if row >= targets.rows.total:
        return
    start = row * targets.width
    if math.isnan(answers[start // levels]):
        _leave_out(dz, outcomes, targets, -1)
        return
    total, factor = 0.0, weights_of(targets, row)[1] / targets.width
    for at in range(start + lane(), start + targets.width, WARP):
        total += losses[at]
        dz[at] = slopes[at] * factor
    _note(outcomes, targets, 0, True, warp_sum(total) / targets.width, 0.0)
