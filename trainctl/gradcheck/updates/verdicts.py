"""From the findings of the updates to the report's checks."""

from collections.abc import Callable
from typing import get_args

import numpy as np

from trainctl.core.wording import listed
from trainctl.gradcheck.case import Workers
from trainctl.gradcheck.report import Check, Report, report_of
from trainctl.gradcheck.updates.findings import Finding, Part
from trainctl.gradcheck.updates.rehearsal import Rehearsal
from trainctl.runs.loop import Machinery

UPDATE = "update"  # the operator of these checks


@np.errstate(all="ignore")  # a NaN or an overflow is reported as a failed check
def check_updates(machinery: Machinery, progress: Callable[[str, float], None]) -> Report:
    """A check for each update and part. All ranks must call it, and all get the same report."""
    rehearsal, cluster, checks = Rehearsal(machinery), machinery.trainer.cluster, list[Check]()
    noisy: dict[str, None] = {}
    for title, own in rehearsal.updates(progress):
        findings = [Finding(*fields) for each in cluster.gather_json(own) for fields in each]
        noisy |= {finding.what: None for finding in findings if finding.is_noisy and not finding.fails}
        for part in get_args(Part):
            if found := [finding for finding in findings if finding.part == part]:
                # The first failure is nearest to the cause.
                failures = [finding for finding in found if finding.fails]
                worst = failures[0] if failures else max(found, key=lambda finding: (finding.is_noisy, finding.error))
                checks.append(
                    Check(
                        name=title,
                        operator=UPDATE,
                        mode="train",
                        grad_req=machinery.config.train.default_grad_req,
                        max_error=worst.error,
                        tolerance=worst.tolerance,
                        worst=worst.what,
                        sampled=False,
                        precision=rehearsal.precision,
                        passed=False if failures else None if worst.is_noisy else True,
                        part=part,
                        layers=list(worst.layers) if failures else [],
                        kernels=list(worst.kernels) if failures else [],
                        cause=worst.cause if failures else "",
                    )
                )
    notes = [_how_it_ran(machinery, rehearsal.precision)]
    if noisy:
        notes.append(f"In some updates, rounding could hide an error of 1% in {listed(noisy, 4, quotes=False)}.")
    return report_of(checks, notes)


def _how_it_ran(machinery: Machinery, precision: str) -> str:
    config, ranks = machinery.config, machinery.trainer.cluster.size
    workers = Workers(machinery.stepper.threads, config.kvstore.contexts, device=machinery.module.device)
    where = f"{workers}" + f", on each of {ranks} ranks" * (ranks > 1)
    wanted = f", as this CPU trains a {config.train.precision} config" * (precision != config.train.precision)
    whose = ", for the first fold" * bool(config.data.folds)
    return f"The updates ran {where}, in {precision}{wanted}{whose}."
