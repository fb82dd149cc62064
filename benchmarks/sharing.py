"""How memory follows depth and threads, and how threads share one long example."""

from collections.abc import Iterator

from measure import TRAINCTL, Bench, print_table, run


def _layers(layer: str, count: int, ending: str) -> str:
    return f"network=[{f'{layer}, ' * count}{ending}]"


def memory(bench: Bench) -> None:
    def convolutions(count: int) -> str:
        layer = "{type: conv2d, channels: 32, kernel: 3, padding: 1, activation: relu}"
        return _layers(layer, count, "global_avg_pool, {type: dense, units: 10}")

    def scoring(count: int) -> float:
        bench.train("resnet", convolutions(count), "train.epochs=0", data=bench.data("large_pictures"))
        files = "--data", bench.data("large_pictures"), "--out", bench.scratch / "outputs.npz"
        commands = ("eval", bench.scratch / "run", "--json"), ("predict", bench.scratch / "run", *files)
        return max(min(run(*TRAINCTL, *words).mebibytes for _ in range(2)) for words in commands)

    def frozen(count: int) -> float:
        settings = convolutions(count), "params=[{match: conv*, grad_req: 'null'}]", "train.max_updates=1"
        return min(bench.train("resnet", *settings, data=bench.data("large_pictures")).mebibytes for _ in range(2))

    def wide(threads: int) -> float:
        layers = _layers("{type: dense, units: 4096, activation: relu}", 3, "{type: dense, units: 10}")
        settings = layers, "train.batch_size=2048", "train.max_updates=1", f"train.threads={threads}"
        return min(bench.train("wide_mlp", *settings, data=bench.data("wide_rows")).mebibytes for _ in range(2))

    def rows() -> Iterator[list[str]]:
        for name, measure, sizes in (
            ("`eval` or `predict`, with 3 and 30 convolutions", scoring, (3, 30)),
            ("training a head on 3 and 30 frozen convolutions", frozen, (3, 30)),
            ("three dense layers of 4,096 at batch 2,048, on 1 and 8 threads", wide, (1, 8)),
        ):
            smaller, larger = map(measure, sizes)
            yield [name, f"{smaller:,.0f} MiB", f"{larger:,.0f} MiB", f"{larger / smaller:.2f}×"]

    print_table(("peak memory", "smaller", "larger", "ratio"), rows())


def one_example(bench: Bench) -> None:
    layers = _layers("{type: dense, units: 1024, activation: relu}", 3, "global_avg_pool, {type: dense, units: 10}")
    seconds: dict[int, list[float]] = {1: [], 2: []}
    for threads in [1, 2] * bench.rounds:
        settings = layers, "train.batch_size=1", f"train.threads={threads}", "train.epochs=4"
        bench.train("wide_mlp", *settings, data=bench.data("long_sequences"))
        seconds[threads].append(bench.last_epochs()[0])
    one, two = map(min, seconds.values())
    row = "three dense layers of 1,024 on 1,024 steps", f"{one:.3f} s", f"{two:.3f} s", f"{one / two:.2f}×"
    print_table(("epoch of 8 examples, batch 1", "1 thread", "2 threads", "speedup"), [row])
