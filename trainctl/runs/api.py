"""Train a config, or resume a run."""

import os
from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import Any

from trainctl.config import Config, load_config
from trainctl.core.errors import UsageError
from trainctl.runs import ranks
from trainctl.runs.frames import Frames
from trainctl.runs.observer import Observer, RunResult
from trainctl.runs.session import Session
from trainctl.runs.signals import Signals
from trainctl.training.cluster import Cluster


def train(
    config: str | os.PathLike[str] | Mapping[str, Any] | Config | None = None,
    out: str | os.PathLike[str] | None = None,
    overrides: Sequence[str] = (),
    *,
    overwrite: bool = False,
    resume: bool = False,
    observer: Observer | None = None,
) -> RunResult:
    """Train `config`, a YAML file or a mapping, into the folder `out` (by default a new one under ./runs).

    In a mapping, `data.train`, `validation` and `test` may be data frames, of which the run keeps a copy.
    `overrides` are KEY=VALUE, as for --set. With `resume`, give no config: the run in `out`, or else the newest
    under ./runs, goes on. On Ctrl-C or SIGTERM the run is saved, and a KeyboardInterrupt is raised.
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
            raise UsageError("A resumed run has its own config and keeps its files: give no config and no overwrite.")
        ranks.check_same_command(cluster, resume, overrides)
        session = Session(cluster, observer or Observer(), signals, cleanup)
        if resume:
            return session.resume(folder, overrides)
        if config is None:
            raise UsageError("Name a config to train, or a run to resume. `trainctl init` writes a first config.")
        frames = Frames(cleanup)
        return session.start(load_config(frames.as_files(config), overrides), folder, overwrite, frames)
