"""From files to examples."""

from pathlib import Path
from typing import Any

from case import Case, Image, Lazy, Spec, np, pd, pl, trainctl
from makers import KINDS, POOL, config, dense, layer, sentences, table


def our_loading(c: Case, data: Spec, *layers: Spec, epochs: int = 0) -> float:
    return c.best(lambda: trainctl.train(config(data, [*layers, *dense(2)], epochs), "run", overwrite=True), 2)


def loading_tables(c: Case) -> float:
    """From a file to standardised and one-hot float32 features. *-mixed add categories and ISO timestamps."""
    form, kind = c.name.split("-")
    count, width = (c.draw(2000, 4000), c.draw(700, 1200)) if kind == "wide" else (c.draw(10**5, 2**18), c.draw(8, 20))
    path, is_mixed, lines = f"data.{form}", kind == "mixed", {"orient": "records", "lines": True}
    if c.side == "setup":
        when = pd.to_datetime(c.random.integers(1.5e9, 1.7e9, count), unit="s").astype(str)
        frame = table(c, count, width, is_mixed).assign(**{"when": when} if is_mixed else {})
        return frame.to_json(path, **lines) if form == "jsonl" else getattr(frame, f"to_{form}")(path, index=False)
    if c.side == "trainctl":
        return our_loading(c, {"source": "table", "train": path, "target": "y", "dates": ["when"] * is_mixed})
    lib, is_pandas = Lazy(c.side), c.side == "pandas"
    read_lines = (lambda path: pd.read_json(path, **lines)) if is_pandas else pl.read_ndjson

    def load() -> Any:
        frame = (read_lines if form == "jsonl" else getattr(lib, f"read_{form}"))(path)
        parts = [((x := frame[[f"x{i}" for i in range(width)]].to_numpy()) - x.mean(0)) / x.std(0)]
        if is_mixed:
            when = pd.to_datetime(frame["when"]) if is_pandas else frame["when"].str.to_datetime()
            days = when.to_numpy().astype("M8[s]").astype("f8") / 86400
            parts += [f(2 * np.pi * (days / period % 1)) for period in (1, 7, 365) for f in (abs, np.sin, np.cos)]
            parts += [days, (pd.get_dummies if is_pandas else pl.DataFrame.to_dummies)(frame[[*KINDS]]).to_numpy()]
        return np.concatenate([part.reshape(len(x), -1) for part in parts], axis=1, dtype="f4"), frame["y"] == "yes"

    return c.best(load, 2)


def loading_text(c: Case) -> float:
    if c.side == "setup":
        return len(sentences(c, c.draw(30_000, 50_000), c.draw(30, 60), 2000))
    if c.side == "trainctl":
        return our_loading(c, {"source": "lines", "train": "data.txt"}, layer("embedding", output_dim=4), POOL)
    counter = Lazy("sklearn.feature_extraction.text").CountVectorizer(token_pattern=r"\w+|\S", min_df=2)
    return c.best(lambda: counter.fit_transform(Path("data.txt").read_text().splitlines()), 2)


def loading_images(c: Case) -> float:
    """Decoding, resizing, and one epoch of random flips and crops."""
    count, full, side = (1500, c.draw(60, 100), 48) if "small" in c.name else (40, c.draw(1500, 2500), c.draw(96, 224))
    for i in range(count if c.side == "setup" else 0):
        Path(f"images/class{i % 2}").mkdir(parents=True, exist_ok=True)
        noise = Image.fromarray(c.random.integers(0, 256, (full // 12, full // 12, 3), np.uint8))
        noise.resize((full, full * 3 // 4), Image.BILINEAR).save(f"images/class{i % 2}/{i}.jpg", quality=90)
    if c.side == "trainctl":
        data = {"source": "images", "train": "images", "shape": [3, side, side]}
        return our_loading(c, data, layer("random_flip"), layer("random_crop"), POOL, epochs=1)

    def read(path: Path) -> Any:
        (image := Image.open(path)).draft("RGB", (side, side))
        (x, y), image = c.random.integers(-4, 5, 2).tolist(), image.convert("RGB").resize((side, side), Image.BILINEAR)
        return np.asarray(image.crop((x, y, x + side, y + side)), "f4")[:, :: 1 if x % 2 else -1].mean((0, 1))

    return c.best(lambda: list(map(read, Path("images").glob("*/*"))), 2)
