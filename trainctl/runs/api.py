"""Train a config, or resume a run."""

import functools
import os
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import Any

from trainctl.config import Config, LoadedConfig, load_config
from trainctl.core.errors import UsageError
from trainctl.core.files import clear_up
from trainctl.runs import python_objects, ranks
from trainctl.runs.callbacks import Callback
from trainctl.runs.data_frames import Frames
from trainctl.runs.observer import Observer, RunResult
from trainctl.runs.session import Session
from trainctl.runs.signals import Signals
from trainctl.store.folder import CONFIG, find_run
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
    under ./runs, continues. On Ctrl-C or SIGTERM the update is finished and saved, and KeyboardInterrupt is raised.
    `optimizer` and `lr_scheduler` take the place of the config's, and must be given again to resume.
    Each of the `callbacks` is called with every epoch's record, and stops the run by returning True.
    Under mpiexec every rank makes the same call.
    """
    overrides = [overrides] if isinstance(overrides, str) else list(overrides)
    folder, signals = None if out is None else Path(out), Signals()
    if folder:
        clear_up(folder)  # the config may be in it
    with ExitStack() as cleanup:
        config, naming, objects = python_objects.taken_from(config, optimizer, lr_scheduler, resume)
        overrides, frames = [*naming, *overrides], Frames(cleanup)

        @functools.cache
        def load() -> LoadedConfig:
            if config is None and not resume:
                raise UsageError("Name a config to train, or a run to resume. `trainctl init` writes a first config.")
            source = find_run(folder).path / CONFIG if resume else frames.as_files(config)
            return frames.narrowed(load_config(source, overrides))

        cluster = ranks.join(lambda: load().config)
        cleanup.enter_context(signals.watching())
        cleanup.enter_context(ranks.only_rank_0_speaks(cluster.rank))
        cleanup.enter_context(cluster.guard())
        if resume and (config is not None or overwrite):
            raise UsageError("A resumed run uses its own config and keeps its files: do not pass config or overwrite.")
        ranks.check_same_command(cluster, resume, overrides)
        session = Session(cluster, observer or Observer(), signals, cleanup, objects=objects, callbacks=callbacks)
        return session.resume(folder, overrides) if resume else session.start(load(), folder, overwrite, frames)
