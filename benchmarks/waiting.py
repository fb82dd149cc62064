"""Whole processes: what a user waits for, and the memory that it takes."""

import itertools
import sys
from collections.abc import Callable, Iterator

from measure import Bench, Process, peer, print_table, run


def whole_processes(bench: Bench) -> None:
    def tiny_run(**environment: object) -> Process:
        return bench.train("mlp_accum", "train.epochs=1", data=bench.data("digits", 100), **environment)

    def resnet(batch: int) -> Process:
        cut = f"train.batch_size={batch}", f"train.accumulation_steps={512 // batch}"
        return bench.train("resnet", "train.max_updates=1", *cut)

    def gpt(**environment: object) -> Process:
        return bench.train("gpt", "train.max_updates=1", **environment)

    # Any setting of Numba's, even this default, hides the kernels that were compiled on installing.
    nothing_compiled = ({"TRAINCTL_CACHE_DIR": bench.scratch / f"cache{n}", "NUMBA_OPT": 3} for n in itertools.count())
    jobs: list[tuple[str, Callable[[], Process]]] = [
        ('`python -c "import numba"`', lambda: run(sys.executable, "-c", "import numba")),
        ("one epoch of 100 digits", tiny_run),
        ("the same, compiling every kernel", lambda: tiny_run(**next(nothing_compiled))),
        ("one update of gpt", gpt),
        ("the same, compiling every kernel", lambda: gpt(**next(nothing_compiled))),
        ("ten epochs of mlp_accum", lambda: bench.train("mlp_accum", "train.epochs=10")),
        ("the same in JAX", lambda: peer("jax", "mlp_accum", 10)),
        ("one update of resnet, batch 512", lambda: resnet(512)),
        ("the same, batch 32 with 16 accumulation steps", lambda: resnet(32)),
    ]

    def rows() -> Iterator[list[str]]:
        for name, job in jobs:
            best = min(job() for _ in range(bench.rounds + 1))  # one more, as the first may compile
            yield [name, f"{best.seconds:.2f} s", f"{best.mebibytes:,.0f} MiB"]

    print_table(("process", "time", "peak memory"), rows())
