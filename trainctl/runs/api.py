"""Train a config, or resume a run."""

import os
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import Any

from trainctl.config import Config, load_config
from trainctl.core.errors import UsageError
from trainctl.runs import python_objects, ranks
from trainctl.runs.callbacks import Callback
from trainctl.runs.frames import Frames
from trainctl.runs.observer import Observer, RunResult
from trainctl.runs.session import Session
from trainctl.runs.signals import Signals
from trainctl.training.cluster import Cluster
from trainctl.training.python_optimizer import Optimizer


def train(
    config: str | os.PathLike[str] | Mapping[str, Any] | Config | None = None,
    out: str | os.PathLike[str] | None = None,
    overrides: Sequence[str] = (),
    *,
    overwrite: bool = False,
    resume: bool = False,
    optimizer: Optimizer | None = None,
    lr_scheduler: Callable[[int], float] | None = None,
    callbacks: Sequence[Callback] = (),
    observer: Observer | None = None,
) -> RunResult:
    """Train `config`, a YAML file or a mapping, into the folder `out` (by default a new one under ./runs).

    In a mapping, `data.train`, `validation` and `test` may be data frames, of which the run keeps a copy.
    `overrides` are KEY=VALUE, as for --set. With `resume`, give no config: the run in `out`, or else the newest
    under ./runs, goes on. On Ctrl-C or SIGTERM the run is saved, and a KeyboardInterrupt is raised.
    `optimizer` and `lr_scheduler` take the place of the config's, and must be given again to resume.
    Each of the `callbacks` is called with every epoch's record, and stops the run by returning True.
    Under mpiexec every rank makes the same call.
    """
    overrides = [overrides] if isinstance(overrides, str) else list(overrides)
    folder, signals = None if out is None else Path(out), Signals()
    with ExitStack() as cleanup:
        cluster = Cluster.join()
        cleanup.enter_context(signals.watching())
        cleanup.enter_context(ranks.only_rank_0_speaks(cluster))
        cleanup.enter_context(cluster.guard())
        if resume and (config is not None or overwrite):
            raise UsageError("A resumed run uses its own config and keeps its files: do not pass config or overwrite.")
        config, naming, objects = python_objects.taken_from(config, optimizer, lr_scheduler, resume)
        overrides = [*naming, *overrides]
        ranks.check_same_command(cluster, resume, overrides)
        session = Session(cluster, observer or Observer(), signals, cleanup, objects=objects, callbacks=callbacks)
        if resume:
            return session.resume(folder, overrides)
        if config is None:
            raise UsageError("Name a config to train, or a run to resume. `trainctl init` writes a first config.")
        frames = Frames(cleanup)
        return session.start(load_config(frames.as_files(config), overrides), folder, overwrite, frames)
