"""Whole jobs and short commands."""

import subprocess
import sys

from case import Case, Lazy, hf, np, pd, torch, trainctl
from makers import (
    KINDS,
    MINILM,
    POOL,
    arrays,
    config,
    dense,
    epoch,
    in_torch,
    layer,
    sentences,
    table,
    tensors,
    torch_epoch,
)


def tables(c: Case) -> float:
    """Default settings on both sides. sklearn-fit times only `fit`. PyTorch trains one plain MLP for 60 epochs."""
    if c.side == "setup":
        table(c, 100_000 if "100k" in c.name else 1000, c.draw(8, 24), True).to_csv("data.csv", index=False)
        return c.cli("init --data data.csv --target y --out warm.yaml", "train warm.yaml --set train.epochs=1")
    if c.side == "trainctl" and c.name != "sklearn-fit":
        return c.cli("init --data data.csv --target y", "train config.yaml --out run")
    y = (x := pd.read_csv("data.csv", dtype=dict.fromkeys(KINDS, "category"))).pop("y")
    if c.side == "torch":
        np.savez("data.npz", x=pd.get_dummies(x).to_numpy("f4"), y=(y == "yes").to_numpy("i8"))
        epoch(c, {}, dense(128, 128, 128, 2), 32, 60)
        return c.clock()
    model = {
        "trainctl": lambda: trainctl.sklearn.Classifier(threads=c.threads),
        "lightgbm": lambda: Lazy("lightgbm").LGBMClassifier(n_jobs=c.threads, verbose=-1),
        "catboost": lambda: Lazy("catboost").CatBoostClassifier(thread_count=c.threads, cat_features=[*KINDS]),
    }[c.side]
    seconds = c.best(lambda: model().fit(x, y), 2 if c.name == "sklearn-fit" else 1)
    return seconds if c.name == "sklearn-fit" else c.clock()


def starting(c: Case) -> float:
    """Short commands, on a small MLP or on MiniLM with 64 texts. The peer of `-h` only imports click."""
    kind, width, texts = c.name.split("-", 1)[1], c.draw(100, 800), sentences(c, 64, c.draw(15, 40))
    data, layers = arrays(c, 2000, (width,), 10), dense(c.draw(60, 200), c.draw(30, 90), 10)
    if kind == "minilm":
        data, layers = {"source": "lines", "train": "data.txt"}, [layer("pretrained", model=MINILM), POOL, *dense(2)]
    if c.side == "setup":
        return c.cli(f"train {config(data, layers, 1)} --out run")
    if c.side == "trainctl":
        command = {"help": "-h", "eval": "eval run", "grad-check": "grad-check made.yaml"}.get(kind)
        return c.cli(command or "train made.yaml --out new --overwrite", rounds=1 if "cold" in c.name else 3)
    if kind == "help":
        return c.best(lambda: subprocess.run([sys.executable, "-c", "import click"], check=True))
    if kind == "minilm":
        model, ids = (a.from_pretrained(MINILM) for a in (hf.AutoModelForSequenceClassification, hf.AutoTokenizer))
        given = lambda rows: ids([texts[i] for i in rows], padding=True, return_tensors="pt")  # noqa: E731
        torch_epoch(c, model.train(), lambda rows: (model(**given(rows)).logits, rows % 2), len(texts), 32, 1)
        model.save_pretrained("tuned")
    elif kind == "eval":
        in_torch(layers, x := tensors()[0])(x)
    elif kind == "grad-check":
        model = in_torch(layers, x := tensors()[0][:32]).double()
        torch.autograd.gradcheck(lambda *_: model(x.double()), tuple(model.parameters()), fast_mode=True, atol=1e-3)
    else:
        epoch(c, data, layers, 32, 1)
    return c.clock()
