"""How a transformer's memory follows its length, and what fine-tuning a large one with LoRA takes."""

from measure import TRAINCTL, Bench, print_table, run


def lengths(bench: Bench) -> None:
    """The process with 10 steps stands for all that does not grow."""

    def peak(steps: int) -> float:
        return min(bench.train("transformer", data=bench.data("one_sequence", steps)).mebibytes for _ in range(2))

    base, short, long = map(peak, (10, 2000, 20_000))
    row = [f"{size - base:,.0f} MiB" for size in (short, long)]
    headers = "memory beyond a 10-step baseline", "2,000 steps", "20,000 steps", "ratio"
    print_table(headers, [["training two layers of 128 features", *row, f"{(long - base) / (short - base):.1f}×"]])


def lora(bench: Bench) -> None:
    folder = bench.scratch / "run"
    bench.train("lora", "train.max_updates=1")  # compiles
    resumed = run(*TRAINCTL, "train", "--resume", folder)
    trained, scored = bench.train("lora"), run(*TRAINCTL, "eval", folder)
    checkpoint = max(path.stat().st_size for path in folder.glob("checkpoints/checkpoint-*"))
    peaks = [f"{process.mebibytes:,.0f} MiB" for process in (trained, resumed, scored)]
    headers = "135 million frozen weights", "train", "resume", "eval", "checkpoint size"
    print_table(headers, [["rank 8 on every matrix, 256 tokens at a time", *peaks, f"{checkpoint / 2**20:,.0f} MiB"]])
