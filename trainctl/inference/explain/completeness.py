"""How far the attributions are from adding up to the change in the output."""

import numpy as np

from trainctl.core.arrays import Array
from trainctl.core.wording import counted
from trainctl.inference.explain.attribution import LARGE_SHARE, STEPS, Attributions, Question


def error_text(error: float) -> str:
    return f"{error:,.0f}" if 10 <= error < 1e9 else f"{error:.2g}"


class Completeness:
    def __init__(self, question: Question, scales: Array | None = None) -> None:
        """With `scales`, one for each raw output, the figures are in the targets' own units."""
        self._question, self._scales = question, scales
        self.examples = self._large = 0
        self._errors = self._changes = self._worst = 0.0

    def counted(self, found: Attributions) -> Attributions:
        """Passes the batch on."""
        errors, changes = np.abs(found.delta), np.abs(found.change)
        self.examples += len(errors)
        self._large += int(np.count_nonzero(found.is_rough))
        if self._scales is not None:
            errors, changes = errors * self._scales[found.target], changes * self._scales[found.target]
        self._errors += errors.sum()
        self._changes += changes.sum()
        self._worst = float(np.max(errors, initial=self._worst))
        return found

    @property
    def summary(self) -> str:
        share = f" ({self._errors / self._changes:.1%} of the output's change)" if self._changes else ""
        return (
            f"Completeness error over {counted(self.examples, 'example')}: "
            f"mean {error_text(self._errors / self.examples)}{share}, largest {error_text(self._worst)}."
        )

    @property
    def advice(self) -> str:
        """Empty unless some example's error is large."""
        if not self._large:
            return ""
        if self._question.method == "gradient":
            return "Plain gradients need not add up to the output's change. --method integrated-gradients does."
        given = self._question.steps or STEPS[-1]
        steps = min(4 * given, STEPS[-1])
        steep = (
            "The output is too steep between the baseline and the input, so those attributions are only approximate."
        )
        remedy = f"Try more steps: --steps {steps}." if steps > given else steep
        return f"The error is above {LARGE_SHARE:.0%} for {counted(self._large, 'example')}. {remedy}"
