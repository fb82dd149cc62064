"""Makes each chosen update with the run's own machinery, and compares it with the reference."""

import math
from collections.abc import Callable, Iterator

import numpy as np

from trainctl.core.errors import DivergenceError
from trainctl.gradcheck.updates import plans
from trainctl.gradcheck.updates.choice import FIRST_UPDATES, Chosen, chosen_windows, first_updates
from trainctl.gradcheck.updates.course import Course
from trainctl.gradcheck.updates.findings import Finding
from trainctl.gradcheck.updates.movement import Movement, Snapshot
from trainctl.gradcheck.updates.rules import plain_rates
from trainctl.gradcheck.updates.twin import Twin
from trainctl.gradcheck.updates.window import Window
from trainctl.ir.operations.data import READING
from trainctl.runs.loop import Machinery

_SMALLEST_LOSS = 0.1  # for each target: a smaller loss is the difference of larger numbers, and rounds as they do


class Rehearsal:
    """Every rank has one, and all find the same of the layers. Each checks the movement of its own weights."""

    def __init__(self, machinery: Machinery) -> None:
        self._machinery = machinery
        self._config, self._task, _, self._module, self._trainer, self._stepper, *_ = machinery
        self._course = Course(machinery)
        self._twin: Twin | None = None
        self.precision = "float32"  # as it really runs

    def updates(self, progress: Callable[[str, float], None]) -> Iterator[tuple[str, list[Finding]]]:
        """Each one's title and findings. It ends after the first that fails, as later ones would only repeat that."""
        chosen = chosen_windows(self._machinery)
        first, further = first_updates(self._machinery), list[Finding]()
        more = [each for each in chosen[FIRST_UPDATES:first] if not each.reason]  # they share a row, unless one fails
        start: Snapshot | None = self._course.snapshot()
        for place, each in enumerate(chosen):
            title = ", ".join(filter(None, [f"update {each.number + 1:,}" * (each.examples is None), each.reason]))
            progress(title, place / len(chosen))
            try:
                findings = [*(() if place else plans.of_the_run(self._machinery)), *self._check(each)]
                if start and place + 1 == first and not self._fails(findings):
                    start = Snapshot(start.tensors, {**start.trainer, "updates": np.zeros(1, np.int64)})
                    findings, start = [*findings, self._course.again_at_once(start, 0, first)], None
            except DivergenceError as problem:
                findings = [Finding("movement", str(problem).removesuffix("."), math.inf)]
            if self._fails(findings):
                yield title, findings
                return
            if place >= first or each not in more:
                yield title, findings
                continue
            further += findings
            if each == more[-1]:
                yield f"{len(more)} more, up to update {each.number + 1}" if len(more) > 1 else title, further

    def _fails(self, findings: list[Finding]) -> bool:
        """On any rank."""
        return any(self._trainer.cluster.gather_json(any(finding.fails for finding in findings)))

    def _check(self, chosen: Chosen) -> list[Finding]:
        findings, course = list(self._course.go_to(chosen.number, chosen.examples)), self._course
        findings += plans.of_an_epoch(self._machinery, course.epoch, course.order, chosen.examples is None)
        if self._fails(findings):
            return findings
        twin, real = self._current_twin(), self._module.stored()
        twin.module.load_state_dict(real)
        window = Window(twin, self._task, course.window, self._config.train.batch_size, course.epoch)
        before = Snapshot(twin.module.stored() | window.statistics, self._trainer.state_dict())
        findings += window.findings()
        if self._fails(findings):
            return findings
        rate = plain_rates(self._config, np.array([self._trainer.updates + 1]), self._stepper.windows).item()
        self._stepper.run(1)
        findings += self._of_the_micro_batches(twin, window)
        if self._fails(findings):
            return findings
        after = Snapshot(real, self._trainer.state_dict(copy=False))
        return [*findings, *self._of_the_tensors(twin, Movement(self._config, rate, window, before, after))]

    def _current_twin(self) -> Twin:
        if self._twin is None or self._twin.trained != self._stepper.compiled().graph.trained:
            self._twin = None  # so that there are never two
            self._twin = Twin(self._machinery)
            self.precision = self._twin.precision
        return self._twin

    def _of_the_micro_batches(self, twin: Twin, window: Window) -> Iterator[Finding]:
        """The twin is handed each one, but the program must find them."""
        tally, kernels = self._stepper.tally(), twin.kernels_under(READING, ("loss", "forward"))
        cause = "Each layer is right, so the fault is in the examples, micro-batches, dropout masks or summed losses"
        totals = {"number of targets": (tally.targets, window.targets), "loss": (tally.loss_sum, window.loss)}
        for what, (actual, expected) in totals.items():
            error = abs(actual - expected) / max(abs(expected), window.targets * _SMALLEST_LOSS, 1e-30)
            yield Finding(
                "outputs", f"the window's {what}", error, layers=["data", "loss"], kernels=kernels, cause=cause
            )

    def _of_the_tensors(self, twin: Twin, movement: Movement) -> Iterator[Finding]:
        optimizer, store, ranks = self._config.optimizer, self._config.kvstore, self._trainer.cluster.size
        steps = {
            "summing it": True,
            "the exchange between ranks": ranks > 1,
            "compression": store.compression,
            "clipping": optimizer.clip_global_norm or optimizer.clip_gradient,
        }
        suspects = ", ".join(filter(steps.get, steps))
        cause = f"Its gradient is right, so the fault is in {suspects}, the rate or the optimizer"
        owners = {name: node.name for node in self._module.network.nodes[::-1] for name in node.tensors.values()}
        for name, layer in owners.items():
            parameter = self._module.parameters.get(name)
            for finding in movement.findings(name, parameter):
                if not finding.fails:
                    yield finding
                elif parameter is None:
                    yield finding._replace(layers=[layer], kernels=twin.kernels_under((layer, "forward")))
                elif finding.what.startswith("the count"):
                    yield finding._replace(layers=[layer])
                else:
                    yield finding._replace(
                        layers=[layer], kernels=twin.update_kernels(parameter.is_sparse), cause=cause
                    )
