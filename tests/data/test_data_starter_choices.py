"""What `init` makes of a file: content decides first, and every config is one that loads and builds."""

import json
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from data_helpers import save, write
from PIL import Image

from trainctl.config import load_config
from trainctl.core.errors import UsageError
from trainctl.runs.setup import build_task, prepare
from trainctl.starter import suggest_config

ROWS = 2000
RANDOM = np.random.default_rng(0)
X, NOISE = RANDOM.normal(size=(2, ROWS)).round(2)
CODES, EFFECTS = RANDOM.integers(0, 40, ROWS), RANDOM.normal(size=40)
SERIALS = RANDOM.permutation(np.arange(600, 9000))[:ROWS]
KINDS = np.where(X > 0, "high", "low")


def started(path, *targets):
    """The config and its fitted preprocessing."""
    loaded = load_config(write("config.yaml", suggest_config(path, targets)))
    dataset, network = prepare(loaded)
    build_task(loaded.config, dataset, network)
    return loaded.config, dataset.preprocessing


def from_columns(*targets, **columns):
    return started(write("d.csv", pd.DataFrame(columns).to_csv(index=False)), *targets)


@pytest.mark.parametrize(
    ("name", "cells", "target", "use"),
    [
        ("NO2", SERIALS, SERIALS / 500, "number"),
        ("id", SERIALS, SERIALS / 500, "number"),
        ("PM10", SERIALS, 0, "number"),
        ("customer_id", SERIALS, 0, None),
        ("account", SERIALS * 997 + 10**7, 0, None),
        ("X", np.arange(ROWS) + 1, np.arange(ROWS) / 500, None),
        ("Unnamed: 0", RANDOM.permutation(ROWS), 0, None),
        ("who", CODES, EFFECTS[CODES], "category"),
        ("who", SERIALS[CODES], EFFECTS[CODES], "category"),
        ("user", CODES, 0, "category"),
        ("area", [f"{code:05}" for code in CODES], 0, "category"),
        ("age", CODES, CODES / 10, "number"),
        ("product_code", CODES, np.sin(CODES / 5), "number"),
        ("sale", np.where(CODES > 30, "1", ""), CODES > 30, "category"),
        ("sale", np.where(np.arange(ROWS) > 1996, 1, 0), 0, "number"),
        ("sale", np.where(CODES > 30, "x", ""), 0, "category"),
        ("one", [7] * ROWS, 0, None),
        ("timestamp", SERIALS[CODES] + 1_500_000_000, EFFECTS[CODES], "date"),
        ("sold", [f"201410{1 + code % 28:02}T000000" for code in CODES], 0, "date"),
        ("power", [" bhp", *(f"{x} bhp" for x in X[1:])], 0, "number"),
        ("speed", ["unknown", *(f"{x} km/h" for x in X[1:])], 0, "number"),
        ("fee", [f"USD {n:,}" for n in SERIALS], 0, "number"),
        ("size", ["unsure", "-", *X[2:]], 0, "number"),
        ("size", np.where(CODES > 9, "-", X.astype(str)), 0, "number"),
        ("use", [f"{x} {['kmpl', 'km/kg'][n % 2]}" for n, x in enumerate(X)], 0, None),
        ("note", [f"今天的外卖{n}感觉味道" for n in SERIALS], 0, "text"),
        ("note", [f"อาหารอร่อยมาก{n}" for n in SERIALS], 0, "text"),
        *((name, [f"seen on day {n}" for n in SERIALS], 0, "text") for name in ("output", "data", "dense1", "branch1")),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_columns(name, cells, target, use):
    _, fitted = from_columns(**{name: cells}, x=X, target=X + NOISE / 3 + target)
    assert {found.column: found.__struct_config__.tag for found in fitted.slots().values()}.get(name) == use


def test_doubts_are_told(caplog):
    from_columns(user=CODES, account=SERIALS * 997 + 10**7, x=X, target=np.arange(ROWS) % 3)
    for doubt in (
        "'user': treated as category codes",
        "'account': may be a serial number",
        "3 distinct integers, treated as classes",
    ):
        assert doubt in caplog.text


@pytest.mark.parametrize(
    ("leak", "target"),
    [
        (np.where(X > 0, "a", "b"), KINDS),
        (X, KINDS),
        (np.where(X > 0, NOISE, np.nan), KINDS),
        (np.exp(X), X),
        (X - NOISE, X),
    ],
)
def test_a_column_that_gives_the_target_away(leak, target, caplog):
    from_columns(noise=NOISE, fair=X + RANDOM.normal(size=ROWS) / 2, target=target)
    assert "away" not in caplog.text
    from_columns(noise=NOISE, leak=leak, target=target)
    assert "'leak' give" in caplog.text and "away" in Path("config.yaml").read_text()


@pytest.mark.parametrize(
    ("cells", "classes"),
    [
        (np.array(["EU", "NA", "APAC"])[CODES % 3], ["APAC", "EU", "NA"]),
        (np.array(["yes", "NA", "no"])[CODES % 3], ["no", "yes"]),
        (np.where(X > 0, "x", ""), ["not x", "x"]),
        (np.array(["a|b", "b", "c|a", "b|c"])[CODES % 4], ["a", "b", "c"]),
    ],
)
def test_the_classes_are_shown(cells, classes, caplog):
    caplog.set_level("INFO")
    assert from_columns(x=NOISE, target=cells)[1].classes == classes
    assert ", ".join(map(repr, classes)) in caplog.text


def test_several_targets():
    config, fitted = from_columns("a", "b", x=NOISE, a=X, b=X**2)
    assert (config.loss.type_name, fitted.target_names, len(fitted.features)) == ("mse", ["a", "b"], 1)
    assert from_columns("a", "b", x=NOISE, a=X > 0, b=CODES % 2)[0].loss.type_name == "sigmoid_cross_entropy"
    letters = np.where(X > 0, "Y", "N")
    assert from_columns("a", "b", x=NOISE, a=letters, b=CODES % 2)[0].loss.type_name == "sigmoid_cross_entropy"
    gappy = np.where(CODES % 2, X.round(3).astype(str), "")
    for second, loss in ((KINDS, "softmax_cross_entropy"), (CODES % 2, "softmax_cross_entropy"), (gappy, "mse")):
        outputs = from_columns("a", "b", x=NOISE, a=X, b=second)[0].outputs
        assert [(own.layer, own.target, own.loss.type_name) for own in outputs] == [("a", "a", "mse"), ("b", "b", loss)]


BODY = "".join(f"{x},{noise},{kind}\n" for x, noise, kind in zip(X[:99], NOISE, KINDS, strict=False))


@pytest.mark.parametrize(
    ("first", "is_data"),
    [
        ("1.5,?,low", True),
        ("1.5,,low", True),
        ("NA,NA,low", True),
        ("0,1,low", True),
        ("0,1,2", False),
        ("2019,2020,kind", False),
        ("a,,kind", False),
        ("0.5,0.1,rare", True),
        ("1990,2005,2010", False),
    ],
)
def test_a_first_row_that_is_data(first, is_data, caplog):
    caplog.set_level("INFO")
    started(write("d.csv", f"{first}\n{BODY}"))
    assert f"Found {99 + is_data} examples" in caplog.text


def test_a_column_that_is_named_after_one_of_its_values(caplog):
    config, fitted = from_columns(text=[f"seen on day {n}" for n in SERIALS], high=KINDS)
    assert (config.data.columns, config.data.target, fitted.classes) == (None, "high", ["high", "low"])
    assert "may be a header or data" in caplog.text


def test_a_number_that_stands_for_no_reading(caplog):
    _, fitted = from_columns(ozone=np.where(CODES > 35, -99, SERIALS // 30), x=X, target=KINDS)
    assert fitted.features[0].scale.extremes[0] == 20 and "'-99' among the numbers of 'ozone'" in caplog.text
    config, _ = from_columns(ozone=np.where(CODES > 35, -99, CODES), balance=np.arange(ROWS) % 900 - 400, target=KINDS)
    assert config.data.missing_values is None


def test_a_count_from_one_is_kept_if_there_is_nothing_else():
    assert from_columns(hours=np.arange(ROWS) + 1, score=np.arange(ROWS) + X)[1].features[0].column == "hours"


def test_a_cover_sheet_is_passed_over():
    with pd.ExcelWriter("d.xlsx") as book:
        pd.DataFrame({"About": ["Our export"]}).to_excel(book, sheet_name="Read me")
        pd.DataFrame({"x": NOISE, "label": KINDS}).to_excel(book, sheet_name="Data")
    assert started("d.xlsx")[0].data.sheet == "Data"


def test_each_column_has_its_own_reason():
    from_columns(who=CODES, user=CODES[::-1], x=X, target=EFFECTS[CODES] + NOISE / 3)
    assert "who  # each value has its own effect" in (text := Path("config.yaml").read_text())
    assert "user  # treated as category codes because of its name" in text


@pytest.mark.parametrize(
    ("line", "source", "loss"),
    [
        ("{n}" + "\t{x}" * 8 + "\t{kind}", "table", "softmax_cross_entropy"),
        ("{kind} a fine film, but number {n} is long", "lines", "softmax_cross_entropy"),
        ("{x} a fine film that is a little too long", "lines", "mse"),
        ("ROMEO:\n{kind} it went", "text", "softmax_cross_entropy"),
        ("{n} and so it went on", "text", "softmax_cross_entropy"),
        ("__label__{kind},seen on day {n}", "table", "softmax_cross_entropy"),
    ],
)
def test_what_a_text_file_holds(line, source, loss):
    rows = (line.format(n=n + 1, x=X[n], kind=KINDS[n]) + "\n" for n in range(300))
    config, _ = started(write("d.txt", "".join(rows)))
    assert (config.data.source, config.loss.type_name) == (source, loss)


@pytest.mark.parametrize("sentence", ["O\tin\nB-LOC\tOslo\n", "in O\nOslo B-LOC\n" * 90], ids=["tag first", "long"])
def test_other_tagged_sentences(sentence):
    config, fitted = started(write("d.txt", f"{sentence}\n" * 20))
    assert (config.data.source, fitted.classes) == ("conll", ["B-LOC", "O"])
    assert sorted(fitted.token_names()[1:]) == ["in", "oslo"]


@pytest.mark.parametrize("header", ['"x" "noise" "kind"', '"" "x" "noise" "kind"'])
def test_a_table_from_r(header):
    rows = "".join(f'"{n}" {row.replace(",", " ")}\n' for n, row in enumerate(BODY.splitlines(), 1))
    fitted = started(write("d.txt", f"{header}\n{rows}"))[1]
    assert [found.column for found in fitted.slots().values()] == ["kind", "x", "noise"]


def test_prices_in_thousands():
    fitted = from_columns(price=[f"€{n:,}".replace(",", ".") for n in SERIALS], target=KINDS)[1]
    assert fitted.features[0].scale.extremes[1] > 8000 and "is in the thousands" in Path("config.yaml").read_text()


def test_nested_fields_are_left_out():
    rows = [{"x": x, "meta": {"n": 1}, "tags": [1], "label": kind} for x, kind in zip(NOISE, KINDS, strict=True)]
    assert started(write("d.json", json.dumps(rows, indent=1)))[0].data.ignore == ("meta", "tags")


@pytest.mark.parametrize("form", ["__label__{} {}", "{1} __label__{0}", "so __label__{} {}"])
def test_fasttext_labels_anywhere(form):
    config, fitted = started(write("d.csv", "".join(form.format(kind, "a fine, long film") + "\n" for kind in KINDS)))
    assert (config.data.source, fitted.classes) == ("lines", ["high", "low"])
    assert not any("label" in token for token in fitted.token_names())


def test_lines_without_spaces():
    assert started(write("d.txt", "".join(f"{kind} 今天的外卖感觉好吃\n" for kind in KINDS)))[0].data.tokens == "char"


@pytest.mark.parametrize("name", ["a.tsv", "a.csv", "a.txt", "train"])
@pytest.mark.parametrize("gap", " \t")
@pytest.mark.parametrize("comment", ["", "# sent_id = 7\n", "# a short note\n"])
def test_conll_under_any_name(name, gap, comment):
    sentence = comment + "Oslo NNP B-NP LOC\n, , O O\n# # O O\ncold JJ B-ADJP O\n\n".replace(" ", gap)
    config, fitted = started(write(name, sentence * 30))
    assert (config.data.source, fitted.classes, len(fitted.token_names())) == ("conll", ["LOC", "O"], 5)


def test_a_table_with_blank_rows_is_no_conll():
    rows = "".join(line + "\n" * (1 + (n % 5 == 4)) for n, line in enumerate(BODY.replace(",", "\t").splitlines()))
    assert started(write("d.tsv", f"x\tnoise\tkind\n{rows}"))[0].data.source == "table"


@pytest.mark.parametrize(
    ("folders", "splits"),
    [
        (["Training", "Testing"], ["Training", None, "Testing"]),
        (["all/seg_train/seg_train", "all/seg_test/seg_test"], ["seg_train", None, "seg_test"]),
        (["train_set", "Valid", "TEST"], ["train_set", "Valid", "TEST"]),
        (["entrenamiento", "prueba"], ["entrenamiento", None, "prueba"]),
        (["opetus", "koe"], ["opetus", None, "koe"]),
    ],
)
def test_split_folders(folders, splits):
    for place, folder in enumerate(folders):
        for name in ("cat", "dog"):
            Path("photos", folder, name).mkdir(parents=True)
            for number in range(2 if place else 6):
                Image.new("L", (4, 4)).save(f"photos/{folder}/{name}/{number}.png")
    config, fitted = started("photos")
    found = [getattr(config.data, split) for split in ("train", "validation", "test")]
    assert [Path(path).name if isinstance(path, str) else None for path in found] == splits
    assert fitted.classes == ["cat", "dog"]


@pytest.mark.parametrize(
    ("y", "loss", "outputs"),
    [
        (np.where(X > 0, 1, -1), "softmax_cross_entropy", 2),
        (CODES % 5 - 2, "softmax_cross_entropy", 5),
        (CODES.astype("f4"), "softmax_cross_entropy", 40),
        ((400 + 100 * X).round(), "mse", 1),
        ((400 + 100 * X).astype(int), "mse", 1),
        (np.stack([CODES, CODES + 1], 1), "mse", 2),
    ],
)
def test_labels_in_arrays(y, loss, outputs, caplog):
    config, fitted = started(save(x=np.stack([X, NOISE, X], 1), y=y))
    assert (config.loss.type_name, fitted.output_size, bool(config.data.standardize)) == (loss, outputs, loss == "mse")
    assert "ignored" not in caplog.text


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("x,x,label\n" + BODY, "both called 'x'"),
        ("x,label\n" + "1,a\n2,a\n" * 9, "1 class"),
        ("x,n,label\n" + BODY + "1,2\n", "line 101"),
    ],
    ids=["twins", "one class", "short row"],
)
def test_what_cannot_train_gets_no_config(content, message):
    with pytest.raises(UsageError, match=message):
        suggest_config(write("d.csv", content))


@pytest.mark.parametrize(
    ("copies", "are_classes", "exempt"),
    [(0, False, 0), (ROWS // 50, False, 2), (3 * ROWS, False, 7), (ROWS // 4, True, 2), (3 * ROWS, True, 3)],
)
def test_folds_are_exempt_from_early_stopping_as_rows_are_copies(copies, are_classes, exempt):
    rows = np.arange(ROWS + copies) % ROWS
    y = np.where(np.median(X + NOISE) < X + NOISE, "high", "low") if are_classes else (X + NOISE).round(2)
    config, _ = from_columns("y", x=X[rows], noise=NOISE[rows], z=np.roll(X, 1)[rows], y=y[rows])
    assert (config.data.folds, config.train.exempt_folds) == (10, exempt)
