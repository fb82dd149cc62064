"""How a transformer's memory follows its length."""

from measure import Bench, print_table


def lengths(bench: Bench) -> None:
    """The process with 10 steps stands for all that does not grow."""

    def peak(steps: int) -> float:
        return min(bench.train("transformer", data=bench.data("one_sequence", steps)).mebibytes for _ in range(2))

    base, short, long = map(peak, (10, 2000, 20_000))
    row = [f"{size - base:,.0f} MiB" for size in (short, long)]
    headers = "memory beyond a 10-step baseline", "2,000 steps", "20,000 steps", "ratio"
    print_table(headers, [["training two layers of 128 features", *row, f"{(long - base) / (short - base):.1f}×"]])
