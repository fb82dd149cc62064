"""Times trainctl beside the tool that a user would otherwise pick, at sizes drawn from a seed. It needs Linux.

Each side of a row is a process of its own, confined to --threads cores. Times are CPU seconds on one thread, and
wall-clock seconds on more. job-*, start-* and cold-* time whole processes, cold-* with only the kernels that were
compiled on installing. Other rows leave out imports, compilation and a first pass.
"""

import argparse
import fnmatch
import json
import os
import resource
import subprocess
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path

from answering import explaining, generating, predicting, predicting_a_file
from case import USERS, Case, Spec
from jobs import starting, tables
from loading import loading_images, loading_tables, loading_text
from training import attention, chains, tagger

GROUPS: list[tuple[Callable[[Case], float], str, str]] = [  # the function, its rows and their peers
    (chains, "mlp-small mlp-large mobilenet grouped dilated conv1d conv1d-depthwise softmax", "torch"),
    (chains, "loop-small loop-large", "torch"),
    (tagger, "gru-tagger", "torch"),
    (attention, "llama llama-long lora vit", "transformers"),
    (predicting, "predict-one predict-many predict-table-one predict-table-many minilm-one minilm-many", "ort"),
    (generating, "generate generate-top-p", "transformers bandwidth"),
    (explaining, "explain-mlp explain-cnn", "captum"),
    (loading_tables, "csv-numeric csv-wide csv-mixed parquet-numeric parquet-mixed jsonl-mixed", "pandas polars"),
    (loading_text, "text-words", "sklearn"),
    (loading_images, "jpeg-small jpeg-photos", "pillow"),
    (predicting_a_file, "job-predict-file", "ort+pandas ort+pyarrow"),
    (starting, "start-help", "click"),
    (starting, "start-train start-eval start-grad-check cold-mlp", "torch"),
    (starting, "cold-minilm", "transformers"),
    (tables, "cold-table", "torch lightgbm"),
    (tables, "sklearn-fit job-table-1k job-table-100k", "lightgbm catboost"),
]
ROWS = {name: (function, peers.split()) for function, names, peers in GROUPS for name in names.split()}
POOLS = "OMP_NUM_THREADS", "MKL_NUM_THREADS", "OPENBLAS_NUM_THREADS", "RAYON_NUM_THREADS", "POLARS_MAX_THREADS"


def measure(name: str, side: str, folder: str, options: argparse.Namespace) -> Spec:
    variables = os.environ | dict.fromkeys(POOLS, str(options.threads))
    variables |= {"TRAINCTL_CACHE_DIR": f"{folder}/empty"} if name.startswith("cold") and side == "trainctl" else {}
    words = [sys.executable, Path(__file__).resolve().parent, name, f"--side={side}", f"--seed={options.seed}"]
    words.append(f"--threads={options.threads}")
    done = subprocess.run(words, cwd=folder, env=variables, capture_output=True, text=True)
    if done.returncode:
        sys.exit(f"{name} failed on the side {side}:\n{done.stderr}")
    return json.loads(done.stdout.splitlines()[-1])


def report(name: str, options: argparse.Namespace) -> None:
    """A line for each peer."""
    with tempfile.TemporaryDirectory(prefix="wide-") as folder:
        _, *peers, ours = (measure(name, side, folder, options) for side in ["setup", *ROWS[name][1], "trainctl"])
    for peer in peers:
        speed, memory = peer["seconds"] / ours["seconds"], ours["mib"] / peer["mib"]
        cells = (
            name,
            f"{ours['seconds']:.3g} s",
            peer["name"],
            f"{speed:.2f}×",
            f"{ours['mib']:,.0f} MiB ({memory:.2f})",
        )
        print(f"| {' | '.join(cells)} |", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("rows", nargs="*", metavar="ROW", default=["*"], help=f"names or globs: {', '.join(ROWS)}")
    parser.add_argument("--seed", type=int, default=0, help="draws the sizes and the data")
    parser.add_argument("--threads", type=int, default=1, help="cores for each side")
    parser.add_argument("--side", help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.side:
        seconds = ROWS[options.rows[0]][0](Case(options.rows[0], options.side, options.seed, options.threads))
        peak = max(resource.getrusage(user).ru_maxrss for user in USERS)
        print("\n" + json.dumps({"name": options.side, "seconds": seconds, "mib": peak / 1024}))
        return
    if unknown := [pattern for pattern in options.rows if not fnmatch.filter(ROWS, pattern)]:
        parser.error(f"no row matches {unknown[0]}")
    os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[-options.threads :])
    print("\n| row | trainctl | peer | speedup | memory |\n" + "|---" * 5 + "|", flush=True)
    for name in dict.fromkeys(name for pattern in options.rows for name in fnmatch.filter(ROWS, pattern)):
        report(name, options)


if __name__ == "__main__":
    main()
