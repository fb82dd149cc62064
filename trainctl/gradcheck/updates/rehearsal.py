"""Drives a run's own machinery through the chosen updates, and compares each with the reference."""

import math
import zlib
from collections.abc import Callable, Iterator

import numpy as np

from trainctl.core.arrays import Array
from trainctl.core.errors import DivergenceError
from trainctl.gradcheck.case import loss_by_index
from trainctl.gradcheck.updates import plans
from trainctl.gradcheck.updates.choice import FIRST_UPDATES, Chosen, chosen_windows
from trainctl.gradcheck.updates.findings import Finding
from trainctl.gradcheck.updates.movement import Movement, Snapshot
from trainctl.gradcheck.updates.rules import plain_rates
from trainctl.gradcheck.updates.twin import Twin
from trainctl.gradcheck.updates.window import Window
from trainctl.ir.operations.data import READING
from trainctl.runs.loop import Machinery
from trainctl.runs.rules import Rules

# Between the chosen updates the run trains as usual, up to so many multiply-adds of forward passes, or windows.
_FREE_WORK, _FREE_WINDOWS = 4_000_000_000, 1000
_SMALLEST_LOSS = 0.1  # for each target: a smaller loss is the difference of larger numbers, and rounds as they do


class Rehearsal:
    """Every rank has one, and all find the same of the layers. Each checks the movement of its own weights."""

    def __init__(self, machinery: Machinery) -> None:
        self._machinery = machinery
        self._config, task, dataset, self._module, self._trainer, self._stepper, *_ = machinery
        self._loss, self._examples = loss_by_index(task), dataset.splits["train"]
        self._size = min(self._config.train.window, len(self._examples))  # of a window
        self._free = min(_FREE_WORK // (self._size * self._module.network.work), _FREE_WINDOWS)
        self._free *= not self._trainer.updates  # a stored run has gone its way
        self._next, self._epoch = 0, 1  # the window at which the run stands, and its epoch
        self._twin: Twin | None = None
        self.precision = "float32"  # as it really runs

    def updates(self, progress: Callable[[str, float], None]) -> Iterator[tuple[str, list[Finding]]]:
        """Each one's title and findings. It ends after the first that fails, as later ones would only repeat that."""
        chosen = chosen_windows(self._machinery)
        together = sum(
            each.number < min(FIRST_UPDATES, self._stepper.windows) for each in chosen if each.examples is None
        )
        start: Snapshot | None = self._snapshot()
        for place, each in enumerate(chosen):
            title = f"update {each.number + 1:,}" * (each.examples is None)
            title = ", ".join(filter(None, [title, each.reason]))
            progress(title, place / len(chosen))
            try:
                findings = [*(() if place else plans.of_the_run(self._machinery)), *self._check(each)]
                if start and place + 1 == together:
                    findings += [] if self._fails(findings) else self._repeat_at_once(start, together)
                    start = None
            except DivergenceError as problem:
                findings = [Finding("movement", str(problem).removesuffix("."), math.inf)]
            yield title, findings
            if self._fails(findings):
                return

    def _fails(self, findings: list[Finding]) -> bool:
        """On any rank."""
        return any(self._trainer.cluster.gather_json(any(finding.fails for finding in findings)))

    def _begin(self, number: int, examples: Array | None = None) -> tuple[int, Array, Array]:
        """Puts the stepper before that window, or before other `examples` in the same epoch as the last.

        Returns the epoch, its order, and the window's examples.
        """
        epoch, window = divmod(number, self._stepper.windows)
        epoch = self._epoch = epoch + 1 if examples is None else self._epoch
        self._machinery.apply_params(epoch)
        order = self._machinery.order(epoch)
        if examples is not None:
            order, window = np.concatenate([examples, order[~np.isin(order, examples)]]), 0
        self._stepper.begin_epoch(epoch, order, window)
        return epoch, order, order[window * self._size :][: self._size]

    def _go_to(self, number: int) -> None:
        """By training, while that is cheap. Then only the counts of updates go on, which set the rate."""
        windows = self._stepper.windows
        while (count := min(number - self._next, self._free, windows - self._next % windows)) > 0:
            self._begin(self._next)
            self._stepper.run(count)
            self._next, self._free = self._next + count, self._free - count
        if number != self._next or self._trainer.updates > number:
            for state in (state for state in self._trainer.states if not state.parameter.is_frozen):
                state.count += max(number - self._next, 0)
            self._trainer.updates, self._free = number, 0
        self._next = number + 1

    def _check(self, chosen: Chosen) -> list[Finding]:
        self._go_to(chosen.number)
        epoch, order, indices = self._begin(chosen.number, chosen.examples)
        if self._fails(findings := list(plans.of_an_epoch(self._machinery, epoch, order, chosen.examples is None))):
            return findings
        twin, real = self._current_twin(), self._module.state_dict(copy=False)
        twin.module.load_state_dict(real)
        window = Window(twin, self._loss, indices, self._config.train.batch_size, epoch)
        before = Snapshot(twin.module.state_dict(copy=False) | window.statistics, self._trainer.state_dict())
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
        cause = "Each layer is right, so the program read other examples, or summed their losses wrongly"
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
        cause = f"Its gradient is right, so the fault is in {', '.join(filter(steps.get, steps))} or the optimizer"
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

    def _repeat_at_once(self, start: Snapshot, count: int) -> list[Finding]:
        """Training makes many updates in one call, and they must give the same bits as these did one by one."""
        one_by_one = self._checksums()
        self._module.load_state_dict(start.tensors, strict=False)
        self._trainer.load_state_dict(start.trainer)
        self._trainer.updates = 0
        self._begin(0)
        self._stepper.run(count)
        twin, changed = self._current_twin(), dict(self._checksums().items() - one_by_one.items())
        found = Finding("movement", "the same updates again, in one call", math.inf if changed else 0.0)
        return [
            found._replace(
                layers=sorted({name.rpartition(".")[0] for name in changed})[:3],
                kernels=[*twin.kernels_under(READING), *twin.update_kernels(False)],
                cause="Something is carried wrongly from one update to the next, or threads race",
            )
        ]

    def _changing(self) -> dict[str, Array]:
        module, trained = self._module, Rules(self._config, self._module.network).ever_trained()
        tensors = module.state_dict(copy=False)
        return {name: values for name, values in tensors.items() if name in trained or name not in module.parameters}

    def _snapshot(self) -> Snapshot:
        return Snapshot({name: values.copy() for name, values in self._changing().items()}, self._trainer.state_dict())

    def _checksums(self) -> dict[str, int]:
        return {name: zlib.crc32(values.ravel("K").data) for name, values in self._changing().items()}
