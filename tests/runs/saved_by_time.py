"""Train CONFIG with a save after every update, and resume a copy of each STEP-th into a folder `resumed-N`.

python saved_by_time.py CONFIG STEP
"""

import itertools
import shutil
import sys

from trainctl.runs import loop, saving
from trainctl.runs.api import train
from trainctl.runs.writer import RunWriter
from trainctl.training.cluster import Cluster


def main(config, step):
    def save_and_copy(*arguments):
        save(*arguments)
        if (number := next(numbers)) % int(step) == 0:
            copies.append(shutil.copytree("run", f"resumed-{number}"))

    save, numbers, copies = RunWriter.save, itertools.count(), []
    loop.CHUNK_SECONDS = saving.LEAST_SECONDS = saving.WORK_PER_SAVE = 0
    RunWriter.save = save_and_copy
    train(config, "run")
    RunWriter.save, saving.LEAST_SECONDS = save, 1e9
    loop.CHUNK_SECONDS = 1
    for copy in Cluster.join().share(copies):
        train(out=copy, resume=True)
    train(config, "unbroken")


if __name__ == "__main__":
    main(*sys.argv[1:])
