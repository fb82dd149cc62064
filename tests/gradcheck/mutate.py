"""Plants each bug, alone, in a copy of the package, and requires `grad-check` to report a wrong result."""

import argparse
import json
import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
from planted_bugs import BUGS, CONFIGS

import trainctl

PACKAGE = Path(trainctl.__file__).parent


def locate(bug):
    """The bug's file, relative to the package. grad-check runs on the CPU here, so no bug lies in the GPU's code."""
    files = (path for path in PACKAGE.rglob(bug.file) if "cuda" not in path.relative_to(PACKAGE).parts)
    found = [path for path in files for _ in range(path.read_text("utf-8").count(bug.old))]
    if len(found) != 1:
        raise LookupError(
            f"The bug {bug.name!r} no longer applies: {bug.old!r} occurs {len(found)} times in files called "
            f"{bug.file}. Plant it again in planted_bugs.py."
        )
    return found[0].relative_to(PACKAGE)


def mutated(bug):
    return (PACKAGE / locate(bug)).read_text("utf-8").replace(bug.old, bug.new)


def write_config(folder, network, shape, dtype, train):
    random = np.random.default_rng(0)
    x = random.integers(256, size=shape) if dtype == "uint8" else random.normal(size=shape)
    np.savez(folder / "data.npz", x=x.astype(dtype), y=np.arange(len(x)) % 2)
    settings = {"data": {"source": "npz", "train": "data.npz"}, "network": network, "train": train}
    (folder / "config.yaml").write_text(json.dumps(settings | {"loss": "softmax_cross_entropy", "optimizer": "sgd"}))
    return "config.yaml"


def failed_checks(folder, check, seed):
    """By the copy in `folder`. An operator's checks are the very ones that the bare command makes of it."""
    target = [write_config(folder, *CONFIGS[check])] if check in CONFIGS else ["--only", check]
    command = [sys.executable, "-B", "-m", "trainctl", "grad-check", *target, "--seed", str(seed), "--json"]
    environment = {"TRAINCTL_CACHE_DIR": str(folder / "cache"), **os.environ, "PYTHONPATH": str(folder)}
    done = subprocess.run(command, cwd=folder, env=environment, capture_output=True, text=True)
    if not done.stdout:
        raise RuntimeError(f"grad-check gave no verdict, and the status {done.returncode}:\n{done.stderr}")
    return [check for check in json.loads(done.stdout)["checks"] if not check["passed"]]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("words", nargs="*", help="only the bugs whose names hold one of these")
    parser.add_argument("--seed", type=int, default=0)
    arguments = parser.parse_args()
    bugs = [bug for bug in BUGS if any(word in bug.name for word in arguments.words or [""])]
    if not bugs:
        parser.error("No bug's name holds one of those words.")
    paths, missed = [locate(bug) for bug in bugs], 0
    with tempfile.TemporaryDirectory() as temporary:
        folder = Path(temporary)
        copy = Path(shutil.copytree(PACKAGE, folder / "trainctl", ignore=shutil.ignore_patterns("__pycache__")))
        for check in dict.fromkeys(bug.check for bug in bugs):
            if failed_checks(folder, check, arguments.seed):
                sys.exit(f"The check of {check} fails with no bug planted.")
        for bug, path in zip(bugs, paths, strict=True):
            (copy / path).write_text(mutated(bug), "utf-8")
            failed = failed_checks(folder, bug.check, arguments.seed)
            shutil.copy(PACKAGE / path, copy / path)
            missed += not failed
            how = f" ({len(failed)} checks, first {failed[0]['name']})" if failed else ""
            print(f"{'caught' if failed else 'MISSED'}  {bug.name}{how}", flush=True)
    print(f"{len(bugs) - missed} of {len(bugs)} bugs were caught.")
    return int(missed > 0)


if __name__ == "__main__":
    sys.exit(main())
