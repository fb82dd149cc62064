"""Train CONFIG into RUN, dying of SIGKILL at seeded moments and resuming until done. Prints where each kill fell.

    python killed_runs.py CONFIG RUN SEED

Each attempt is a forked child that kills itself at its nth step of one kind. The kinds take turns, and all but
training lie inside a save.
"""

import itertools
import os
import random
import signal
import sys
from pathlib import Path

from trainctl.runs import loop
from trainctl.runs.api import train
from trainctl.store import tensor_file
from trainctl.store.folder import RunFolder
from trainctl.training.stepper import Stepper

MOMENTS = ("training", "writing", "syncing", "renaming", "removing")
MOST_STEPS = 6


def die_at(fatal_moment, last_step, run):
    steps = iter(range(last_step))

    def step(moment):
        if moment == fatal_moment and next(steps, None) is None:
            print(moment, flush=True)
            os.kill(os.getpid(), signal.SIGKILL)

    def count_calls(owner, name, moment):
        original = getattr(owner, name)
        setattr(owner, name, lambda *arguments, **options: step(moment) or original(*arguments, **options))

    def slabs(tensors, original=tensor_file._slabs):
        for index, slab in enumerate(original(tensors)):
            if index == 2 and any(run.rglob(".*.safetensors.*")):
                step("writing")
            yield slab

    loop.CHUNK_SECONDS = 0  # a window at a time, so that the steps are the same on every machine
    tensor_file._slabs = slabs
    count_calls(Stepper, "run", "training")
    count_calls(os, "fsync", "syncing")
    count_calls(os, "replace", "renaming")
    count_calls(os, "unlink", "removing")


def main(config, run, seed):
    chance, status = random.Random(seed), None
    moments = itertools.cycle(chance.sample(MOMENTS, len(MOMENTS)))
    while status != 0:
        moment, last_step = next(moments), chance.randrange(MOST_STEPS)
        if (child := os.fork()) == 0:
            die_at(moment, last_step, Path(run))
            if RunFolder(Path(run)).holds_run():
                train(out=run, resume=True)
            else:
                train(config, run)
            os._exit(0)
        status = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
        if status not in (0, -signal.SIGKILL):
            sys.exit(status)


if __name__ == "__main__":
    main(*sys.argv[1:])
