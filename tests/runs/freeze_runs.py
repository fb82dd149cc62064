"""Freezes a small stopped run of each kind as format_N_NAME.

Run `python tests/runs/freeze_runs.py [NAME...]` once for each new format version N. It never replaces a folder,
because the folders stand for the runs that users already have.
"""

import contextlib
import datetime
import gzip
import json
import shutil
import struct
import sys
import tempfile
from pathlib import Path

import numpy as np
import openpyxl
import pyarrow as pa
import pyarrow.parquet as pq
from PIL import Image
from safetensors import safe_open

HERE = Path(__file__).resolve().parent
sys.path += [str(HERE.parent), str(HERE.parent / "pretrained")]

import tiny_models  # noqa: E402
from frozen_runs import observe  # noqa: E402

import trainctl  # noqa: E402
from trainctl.store.tensor_file import read_tensors, write_tensors  # noqa: E402

# Each case writes its data, with labelled new data named new*, and returns its config's sections.
CASES = {}
OUT = {"type": "dense", "name": "out", "units": "auto"}
WORDS = ["the", "The", "film", "was", "so", "very", "McCoy", "café", "it’s", "B52", "great", "awful", "!"]
START = datetime.datetime(2023, 1, 2)


def case(make):
    CASES[make.__name__] = make
    return make


def write(path, lines, encoding="utf-8"):
    Path(path).write_bytes("".join(f"{line}\n" for line in lines).encode(encoding))


def sentence(random):
    return " ".join(random.choice(WORDS, random.integers(2, 6)))


def later(random):
    return START + datetime.timedelta(minutes=int(random.integers(600_000)))


def pooled(name, *inputs):
    layers = [
        {"type": "embedding", "name": f"{name}{at}", "inputs": [it], "output_dim": 2} for at, it in enumerate(inputs)
    ]
    added = [{"type": "add", "inputs": [layer["name"] for layer in layers]}] if len(layers) > 1 else []
    return [*layers, *added, {"type": "global_avg_pool", "name": name}]


def table(train, target, **keys):
    return {"source": "table", "train": train, "target": target, "validation": 0.25} | keys


@case
def csv(random):
    """A European export, with eight rows repeated exactly."""

    def row(at):
        power = "" if at % 7 == 3 else f"{random.uniform(50, 200):.1f} bhp".replace(".", ",")
        price = f"{random.integers(1, 30)}.{random.integers(1000):03},{random.integers(100):02} €"
        town = random.choice(["Oslo", "Oslo", "OSLO", "Tromsø", "Bergen", "NA"])
        seen = f"{later(random):%Y-%m-%dT%H:%M}+0{1 + at % 2}:00" if at % 9 != 4 else ""
        built = f"{13 + at % 15}/{1 + at % 12}/{random.choice(['69', '98', '05', '24', '68'])}"
        cells = [at, power, price, f"{random.integers(100)}%", town, random.choice([2, 4, 5]), seen, built]
        return ";".join(map(str, [*cells, sentence(random), f"00{at % 4}", random.choice(["van", "car", "bus"])]))

    header, rows = "row;Power;price;share;town;doors;seen;built;note;shop;kind", [row(at) for at in range(32)]
    write("train.csv", [header, *rows, *rows[:8]])
    write("test.csv", [header, *map(row, range(40, 46))])
    unseen = "60;99 bhp;1.234 €;5%;Narvik;3;2024-02-29 12:00;3/1/24;never seen;9;car"
    write("new.csv", [header, *map(row, range(50, 54)), unseen, "61;;;;;;;;;2;van"], "cp1252")
    data = table("train.csv", "kind", test="test.csv", ignore=["row"], units={"Power": "bhp"}, categorical=["doors"])
    network = [
        *pooled("words", "note", "note.suffix2", "note.shape"),
        {"type": "embedding", "name": "shops", "inputs": ["shop"], "output_dim": 2},
        {"type": "concat", "inputs": ["data", "words", "shops"]},
        OUT,
    ]
    columns = {"dates": ["seen", "built"], "text_columns": ["note"], "id_columns": ["shop"]}
    return {"data": data | columns | {"time_zone": "Europe/Oslo"}, "network": network}


@case
def bins(random):
    """Missing numbers reach the network, and the target is a number far from 0."""

    def row(at):
        size = "?" if at % 5 == 2 else f"{random.lognormal(3):.2f}"
        return (
            f'{size},"{random.integers(1000, 9000):,}.5",{random.choice(["a", "A", "b"])},{random.normal(759, 40):.0f}'
        )

    rows = [row(at) for at in range(28)]
    write("train.csv", ["size,cost,grade,rent", *rows, *rows[:4], "3,4.5,a,"])
    write("new.csv", ["size,cost,grade,rent", *map(row, range(4))])
    network = [{"type": "quantile_bins", "bins": 3, "min_count": 4}, OUT]
    return {"data": table("train.csv", "rent", keep_missing=True), "network": network, "loss": "mse"}


@case
def outputs(random):
    """Two, each with gaps, on weighted rows: one with a threshold, and one with an interval."""

    def row(at):
        size = random.normal()
        flag, cost = "yes" if size > 0.3 else "no", f"{500 + 40 * size + random.normal(0, 9):.0f}"
        return f"{size:.2f},{'' if at % 7 == 2 else flag},{'' if at % 7 == 4 else cost},{1 + at % 3}"

    write("train.csv", ["size,flag,cost,trust", *map(row, range(36))])
    write("new.csv", ["size,flag,cost,trust", *map(row, range(6))])
    return {
        "data": table("train.csv", None, weight="trust"),
        "network": [OUT, OUT | {"name": "amount", "inputs": ["data"]}],
        "loss": None,
        "outputs": [
            {"layer": "out", "target": "flag", "loss": "softmax_cross_entropy", "threshold": "f1"},
            {"layer": "amount", "target": "cost", "loss": {"type": "interval", "share": 0.6}, "weight": 0.5},
        ],
    }


@case
def parquet(random):
    def save(path, count):
        times = [later(random) for _ in range(count)]
        columns = {
            "weight": pa.array(np.float32(random.normal(5, 2, count)), mask=np.arange(count) % 6 == 1),
            "dose": np.float32(random.choice([0.1, 0.2, 0.7], count)),
            "count": random.integers(10**7, 10**8, count),
            "stamp": pa.array(times, pa.timestamp("ms")),
            "zoned": pa.array(times, pa.timestamp("us", "Europe/Oslo")),
            "day": [time.date() for time in times],
            "member": pa.array(random.random(count) < 0.5, mask=np.arange(count) % 7 == 2),
            "amount": [f"{value:.2f}" for value in random.normal(100, 30, count)],
            "colour": pa.array(random.choice(["red", "blue"], count)).dictionary_encode(),
            "sold": random.random(count) < 0.5,
        }
        pq.write_table(pa.table(columns), path, store_schema=True, write_statistics=False)

    save("train.parquet", 32)
    save("new.parquet", 5)
    return {"data": table("train.parquet", "sold", dates=["stamp", "zoned", "day"], categorical=["dose"])}


@case
def workbook(random):
    def save(path, count):
        book = openpyxl.Workbook()
        book.active.append(["See the next sheet"])
        sheet = book.create_sheet("Sales")
        sheet.append(["Sales by shop"])
        sheet.append([])
        sheet.append(["Body Mass", "share", "day", "member", "code", "typed", "price"])
        for at in range(count):
            mass = "#N/A" if at % 8 == 3 else round(random.normal(4, 1), 3)
            typed = f"{random.normal(20, 5):.1f}" if at % 2 else int(random.integers(30))
            cells = [mass, round(random.random(), 2), later(random), at % 3 == 0, [12, "x7", "y8"][at % 3], typed]
            sheet.append([*cells, round(random.normal(1200, 300), 2)])
            sheet.cell(sheet.max_row, 2).number_format = "0%"
        book.save(path)

    save("train.xlsx", 32)
    save("new.xlsx", 5)
    return {"data": table("train.xlsx", "price", sheet="Sales", dates=["day"]), "loss": "huber"}


@case
def jsonl(random):
    def row(at):
        labels = [name for name in ("action", "comedy", "drama") if random.random() < 0.5]
        cells = {"length": round(random.normal(90, 20), 1), "year": str(1990 + at), "colour": at % 3 == 0}
        cells |= {"rating": ["PG", 12, 15.0, None][at % 4], "extra": {"a": at}, "genres": labels or ["drama"]}
        return json.dumps({key: value for key, value in cells.items() if key != "length" or at % 6 != 2})

    write("train.jsonl", map(row, range(32)))
    write("new.jsonl", map(row, range(5)))
    return {
        "data": table("train.jsonl", "genres", ignore=["extra"], categorical=["rating"], label_separator="|"),
        "loss": "sigmoid_cross_entropy",
    }


@case
def early_stopping(random):
    """Folds whose members stop at different epochs."""

    def row(at):
        size = random.normal()
        return f"{size:.2f}\t{random.choice(['north', 'south', ''])}\t{'yes' if size + random.normal() > 0 else 'no'}"

    rows = [row(at) for at in range(32)]
    write("train.tsv", ["size\tfarm\tripe", *rows, *rows[:4]])
    write("test.tsv", ["size\tfarm\tripe", *map(row, range(6))])
    write("new.tsv", ["size\tfarm\tripe", *map(row, range(4))])
    return {
        "data": {"source": "table", "train": "train.tsv", "test": "test.tsv", "target": "ripe", "folds": 3},
        "optimizer": {"type": "adam", "learning_rate": 0.3},
        "train": {"epochs": 8, "max_updates": 7, "early_stopping": {"patience": 2}},
    }


def days(random, path, numbers):
    def row(at):
        sold = "" if at % 17 == 9 else f"{100 + at + random.normal(0, 5):.1f}"
        heat = "" if at % 11 == 5 else f"{random.normal(15, 4):.1f}"
        day = START + datetime.timedelta(days=int(at))
        return f"{day:%Y-%m-%d},{heat},{random.choice(['sun', 'rain'])},{sold},{random.integers(20)}"

    write(path, ["day,heat,sky,sold,returned", *map(row, random.permutation(numbers))])


@case
def forecast(random):
    """Shuffled rows, with four days absent."""
    days(random, "train.csv", [*range(20), *range(24, 52)])
    days(random, "new.csv", range(61, 69))
    data = table("train.csv", ["sold", "returned"], dates=["day"], order_by="day")
    return {"data": data | {"forecast": {"history": 3, "horizon": 2}}, "network": ["flatten", OUT], "loss": "mse"}


@case
def many_series(random):
    """Over a year of days, so that a summary has every kind of feature but the hours. One shop opens late."""

    def rows(shop, size, first, last):
        for at in range(first, last):
            offer, day = random.random() < 0.2, START + datetime.timedelta(days=at)
            sold = size * (1 + offer + (at % 7 == 5)) * random.uniform(0.9, 1.1)
            if at % 37 != 9:
                yield f"{shop},{day:%Y-%m-%d},{sold:.0f},{offer:d},{random.integers(30)}"

    header = "shop,day,sold,offer,heat"
    write("train.csv", [header, *rows("a", 20, 0, 620), *rows("b", 900, 590, 620)])
    write("new.csv", [header, *rows("b", 900, 620, 632), *rows("c", 50, 625, 632)])
    data = table("train.csv", "sold", order_by="day", forecast={"horizon": 2, "series": "shop", "known": "offer"})
    output = {"type": "formula", "inputs": ["smoothed", "spread", "out"], "expression": "smoothed + spread * out"}
    network = [OUT | {"inputs": ["data"]}, output]
    return {"data": data | {"validation": 0.1}, "network": network, "loss": "mae", "train": {"batch_size": 400}}


@case
def ordered(random):
    days(random, "train.csv", [*range(30), 22, 23, 23])
    days(random, "new.csv", range(61, 66))
    return {"data": table("train.csv", "sold", dates=["day"], order_by="day"), "loss": "mae"}


@case
def lines(random):
    rows = [f"{random.choice(['good', 'bad', 'fine'])} {sentence(random)}" for _ in range(28)]
    write("train.txt", ["# reviews", *rows, *rows[:4]])
    write("new.txt", ["__label__good the GREAT film", "__label__bad never seen", "__label__fine " + "so very " * 4])
    data = {"source": "lines", "train": "train.txt", "validation": 0.25, "comment": "#", "lowercase": True}
    data |= {"max_length": 4, "label_map": {"fine": "good"}, "buckets": [2, 4]}
    return {"data": data, "network": [*pooled("words", "data", "data.pair"), OUT]}


@case
def conll(random):
    def block(at):
        words = sentence(random).split()
        tags = ["_" if random.random() < 0.1 else "LONG" if len(word) > 3 else "SHORT" for word in words]
        rows = [f"{n}\t{word}\t_\t{tag}" + "\t_" * 6 for n, (word, tag) in enumerate(zip(words, tags, strict=True), 1)]
        return "\n".join([f"# sent_id = {at}", *(["1-2\tboth" + "\t_" * 8] if at % 5 == 0 else []), *rows, ""])

    for path, count in (("train.conllu", 24), ("validation.conllu", 5), ("new.conllu", 3)):
        write(path, map(block, range(count)))
    data = {"source": "conll", "train": "train.conllu", "validation": "validation.conllu"}
    return {"data": data, "network": [*pooled("words", "data", "data.prefix2")[:-1], OUT]}


@case
def text(random):
    write("train.txt", [sentence(random) for _ in range(44)])
    write("new.txt", ["the film was new", "so very great !"])
    data = {"source": "text", "train": "train.txt", "validation": 0.2, "sequence_length": 5, "max_vocabulary": 8}
    return {"data": data, "network": [{"type": "embedding", "output_dim": 2}, OUT]}


@case
def npz(random):
    for path, count in (("train.npz", 32), ("new.npz", 4)):
        x = np.float32(random.normal([10, -300], [2, 50], (count, 4, 2)))
        np.savez(path, x=x, y=x[:, 0, 0] * 7, lengths=random.integers(1, 5, count))
    data = {"source": "npz", "train": "train.npz", "validation": 0.25, "standardize": True, "scale": 0.5}
    return {"data": data, "network": ["global_avg_pool", OUT], "loss": "mse"}


@case
def idx(random):
    for path, shape, top in (("images.gz", (32, 3, 3), 256), ("labels.gz", (32,), 3), ("new.idx", (4, 3, 3), 256)):
        content = struct.pack(f">HBB{len(shape)}I", 0, 8, len(shape), *shape)
        content += random.integers(top, size=shape, dtype=np.uint8).tobytes()
        Path(path).write_bytes(gzip.compress(content, mtime=0) if path.endswith(".gz") else content)
    return {"data": {"source": "idx", "train": {"images": "images.gz", "labels": "labels.gz"}, "validation": 0.25}}


def image_folders(save):
    """`save(path, at)` adds the suffix."""
    for folder, count in (("train", 8), ("new", 2)):
        for at in range(count):
            Path(folder, ["cat", "dog"][at % 2]).mkdir(parents=True, exist_ok=True)
            save(f"{folder}/{['cat', 'dog'][at % 2]}/{at}", at)
    return {"source": "images", "train": "train", "validation": 0.25}


def photos(random):
    """JPEGs large enough for a decoder to shrink, one of them turned by its EXIF tag, and transparent PNGs."""

    def save(path, at):
        if at % 4 == 1:
            return Image.fromarray(random.integers(256, size=(5, 6, 4), dtype=np.uint8)).save(f"{path}.png")
        exif = Image.Exif()
        exif[0x0112] = 6 if at == 2 else 1
        image = Image.fromarray(random.integers(256, size=(5, 6, 3), dtype=np.uint8)).resize((56, 44))
        return image.save(f"{path}.jpg", exif=exif, quality=40, optimize=True)

    return image_folders(save)


@case
def images(random):
    return {"data": photos(random) | {"shape": [3, 4]}, "train": {"batch_size": 2, "max_updates": 4}}


@case
def deep_images(random):
    def save(path, at):
        Image.fromarray(random.integers(4000, size=(3, 3), dtype=np.uint16)).save(f"{path}.png")

    return {"data": image_folders(save), "train": {"batch_size": 2, "max_updates": 4}}


def adapted(*layers):
    rules = [{"match": "trunk.*", "grad_req": None}, {"match": "*.in_proj_weight", "lora": {"rank": 1}}]
    return {"network": [tiny_models.trunk(), *layers, OUT], "params": rules}


@case
def lora_text(random):
    tiny_models.publish("bert", num_hidden_layers=1, hidden_size=4, intermediate_size=4)
    write("new.txt", ["__label__good the film was Great", "__label__bad awful zebras", "__label__bad " + "so " * 14])
    return {"data": tiny_models.labelled_lines(32) | {"validation": 0.25}} | adapted("global_avg_pool")


@case
def lora_images(random):
    tiny_models.publish("vit", num_hidden_layers=1, hidden_size=4, intermediate_size=4)
    return {"data": photos(random), "train": {"batch_size": 2, "max_updates": 4}} | adapted("first_step")


def make_portable(run):
    """Makes every path relative to the run, and drops the files that resuming does not need."""
    shutil.rmtree("model", ignore_errors=True)
    for path in [run / ".lock", *sorted(run.glob("checkpoints/checkpoint-*"))[:-1]]:
        path.unlink(missing_ok=True)
    here = str(Path.cwd())
    for path in (run / "config.yaml", run / "result.json"):
        path.write_text(path.read_text().replace(str(run.absolute()), "run").replace(here, ".."))
    for path in run.rglob("*.safetensors"):
        file = read_tensors(path)
        metadata = {key: value.replace(here, "..") for key, value in file.metadata.items() if key != "checksum"}
        write_tensors(path, metadata["kind"], file.tensors, metadata)
    assert not any(here.encode() in path.read_bytes() for path in Path().rglob("*") if path.is_file())


def freeze(name):
    with tempfile.TemporaryDirectory() as scratch, contextlib.chdir(scratch):
        Path("made").mkdir()
        with contextlib.chdir("made"):
            sections = CASES[name](np.random.default_rng(list(name.encode())))
            config = {"seed": 1, "network": [OUT], "loss": "softmax_cross_entropy"}
            config |= {"optimizer": {"type": "adam", "learning_rate": 0.05}} | sections
            config["train"] = {"epochs": 3, "batch_size": 8, "threads": 1, "max_updates": 5} | sections.get("train", {})
            assert trainctl.train(config, "run").status == "max_updates"
            make_portable(Path("run"))
        with safe_open("made/run/model.safetensors", "numpy") as file:
            folder = HERE / f"format_{file.metadata()['format_version']}_{name}"
        if folder.exists():
            sys.exit(f"{folder} exists, and is never replaced. Name only the runs that are missing.")
        splits = ["train", "validation", *(["test"] if "test" in config["data"] else [])]
        expected = observe(Path(shutil.copytree("made", "copy")), splits)
        write_expected(Path("made"), expected)
        shutil.copytree("made", folder)
    print(folder.name)


def write_expected(folder, expected):
    entries = ",\n".join(f"  {json.dumps(key)}: {json.dumps(value)}" for key, value in expected.items())
    (folder / "expected.json").write_text(f"{{\n{entries}\n}}\n")


if __name__ == "__main__":
    for name in sys.argv[1:] or CASES:
        freeze(name)
