"""The data and networks of the rows, for trainctl and for PyTorch."""

import json
from collections.abc import Callable
from pathlib import Path
from typing import Any

from case import Case, Spec, nn, np, pd, torch, trainctl

MINILM, SMOLLM = "sentence-transformers/all-MiniLM-L6-v2", "HuggingFaceTB/SmolLM2-135M-Instruct"
KINDS = {"shop": 5, "town": 40, "kind": 12}  # a table's categorical columns, and their numbers of values
POOL = {"type": "global_avg_pool"}


def layer(kind: str, **settings: Any) -> Spec:
    return {"type": kind, **settings}


def dense(*widths: int) -> list[Spec]:
    return [*(layer("dense", units=w, activation="relu") for w in widths[:-1]), layer("dense", units=widths[-1])]


def conv(channels: int, kernel: int, stride: int = 1, groups: int = 1, dilation: int = 1, dims: int = 2) -> list[Spec]:
    sizes = {"kernel": kernel, "stride": stride, "padding": dilation * (kernel // 2), "dilation": dilation}
    made = layer(f"conv{dims}d", channels=channels, groups=groups, **sizes)
    return [made, layer("batch_norm"), layer("clip", min=0, max=6)] if dims == 2 else [made | {"activation": "relu"}]


def config(data: Spec, network: list[Spec], epochs: int = 0, batch: int = 32, **more: Any) -> str:
    more |= {"data": data, "network": network, "train": {"epochs": epochs, "batch_size": batch, "checkpoint_every": 0}}
    Path("made.yaml").write_text(json.dumps(more | {"loss": "softmax_cross_entropy", "optimizer": "adamw"}))
    return "made.yaml"


def arrays(c: Case, count: int, shape: tuple[int, ...], classes: int, ids: int = 0, ragged: bool = False) -> Spec:
    """Random examples: numbers with a label each, or tokens below `ids` with a label per token."""
    if c.side == "setup":
        x = c.random.integers(0, ids, (count, *shape)) if ids else c.random.standard_normal((count, *shape), "f4")
        y = c.random.integers(0, classes, x.shape if ids else count)
        np.savez("data.npz", x=x, y=y, **({"lengths": c.random.integers(2, shape[0] + 1, count)} if ragged else {}))
    return {"source": "npz", "train": "data.npz"}


def table(c: Case, count: int, numbers: int, mixed: bool) -> Any:
    x = c.random.standard_normal((count, numbers))
    frame = pd.DataFrame((x * 10.0 ** (np.arange(numbers) % 4)).round(4)).add_prefix("x")
    score = x[:, 0] * x[:, 1] + np.sin(2 * x[:, 2]) + (x[:, 3] > 0.5) + c.random.logistic(0, 0.4, count)
    for name, kinds in KINDS.items() if mixed else ():
        codes = c.random.integers(0, kinds, count)
        frame[name] = np.array([f"{name}_{a}{b}" for a in "ab" for b in "abcdefghijklmnopqrst"])[codes]
        score += np.sin(codes) / 2
    return frame.assign(y=np.where(score > 0.3, "yes", "no"))


def sentences(c: Case, count: int, longest: int, stems: int = 1) -> list[str]:
    """Setup also writes them to data.txt, with labels."""
    plain = "the a film story was is not very good bad long funny actor plot ending , . ! never again"
    words = np.array([f"{word}{stem or ''}" for stem in range(stems) for word in plain.split()])
    texts = [" ".join(words[c.random.zipf(1.2, n) % len(words)]) for n in c.random.integers(5, longest, count)]
    if c.side == "setup":
        Path("data.txt").write_text("".join(f"label{i % 2} {text}\n" for i, text in enumerate(texts)))
    return texts


def tensors() -> list[Any]:
    return [torch.from_numpy(array) for array in np.load("data.npz").values()]


def in_torch(layers: list[Spec], x: Any) -> Any:
    """The same chain of layers, for examples like `x`."""
    convolution = nn.LazyConv2d if x.ndim == 4 else nn.LazyConv1d
    makers: dict[str, Callable[[Spec], Any]] = {
        "dense": lambda s: nn.LazyLinear(s["units"]),
        "conv": lambda s: convolution(*map(s.get, ("channels", "kernel", "stride", "padding", "dilation", "groups"))),
        "batch_norm": lambda s: nn.LazyBatchNorm2d() if x.ndim == 4 else nn.LazyBatchNorm1d(),
        "dropout": lambda s: nn.Dropout(s["rate"]),
        "clip": lambda s: nn.ReLU6(inplace=True),
        "embedding": lambda s: nn.Embedding(s["input_dim"], s["output_dim"]),
        "global_avg_pool": lambda s: nn.Sequential(getattr(nn, f"AdaptiveAvgPool{x.ndim - 2}d")(1), nn.Flatten()),
    }
    model = nn.Sequential()
    for s in layers:
        model.extend([makers["conv" if "kernel" in s else s["type"]](s), *[nn.ReLU(True)] * ("activation" in s)])
    model(x[:2])
    return model.to(memory_format=torch.channels_last)


def torch_epoch(c: Case, model: Any, scores: Callable[[Any], Any], count: int, batch: int, rounds: int = 3) -> float:
    """`scores` gives the logits and labels of the chosen examples."""
    optimizer = torch.optim.AdamW([p for p in model.parameters() if p.requires_grad], fused=True)

    def update(logits: Any, y: Any) -> None:
        nn.functional.cross_entropy(logits.flatten(0, -2), y.flatten()).backward()
        optimizer.step()
        optimizer.zero_grad()

    return c.best(lambda: [update(*scores(chosen)) for chosen in torch.randperm(count).split(batch)], rounds)


def epoch(c: Case, data: Spec, layers: list[Spec], batch: int, rounds: int = 3, **more: Any) -> float:
    if c.side == "torch":
        x, y = tensors()
        model = in_torch(layers, x := x.transpose(1, 2).contiguous() if x.ndim == 3 else x)
        return torch_epoch(c, model, lambda chosen: (model(x[chosen]), y[chosen]), len(x), batch, rounds)
    marks: list[float] = []
    if c.side == "trainctl":
        trainctl.train(config(data, layers, 3, batch, **more), "run", callbacks=[lambda _: marks.append(c.clock())])
    return float(min(np.diff(marks), default=0))
