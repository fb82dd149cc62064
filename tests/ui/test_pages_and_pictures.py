"""Reports and explanations for every kind of model, and that users' text stays text in all of them."""

import base64
import io
import shutil
import sys
from html.parser import HTMLParser
from pathlib import Path

import matplotlib
import numpy as np
import pytest
import trained_runs
from PIL import Image
from rich.console import Console
from trained_runs import ACTIVE, read_csv, run_command

import trainctl
from trainctl.inference.explain.cards import Bars, Card, Explanation, HeatMap, Words
from trainctl.inference.prediction_files import spreadsheet_safe
from trainctl.reports.report import build_report
from trainctl.store.folder import find_run
from trainctl.ui.colours import LOWERS, NEUTRAL, RAISES, signed_colours
from trainctl.ui.console import inert
from trainctl.ui.explanations.figure import save_explanation
from trainctl.ui.explanations.terminal import print_explanation
from trainctl.ui.pages.charts import line_chart
from trainctl.ui.pages.markup import image_tag

RUNS = [
    "classifier",
    "binary",
    "regressor",
    "multi_label",
    "sentiment",
    "tagger",
    "language_model",
    "pictures",
    "series",
]


class Page(HTMLParser):
    def __init__(self, html):
        super().__init__()
        self.tags, self.texts = [], []
        self.feed(html)

    def handle_starttag(self, tag, attributes):
        self.tags.append((tag, dict(attributes)))

    def handle_data(self, text):
        self.texts.append(text)

    def all(self, wanted):
        return [attributes for tag, attributes in self.tags if tag == wanted]


def page_of(*command):
    """Also checks that the page needs no other file, and runs nothing."""
    run_command(*command, "--out", "page.html")
    html = Path("page.html").read_text("utf-8")
    page = Page(html)
    assert not page.all("script") + page.all("link")
    assert all(image["src"].startswith("data:image/png") for image in page.all("img"))
    assert "\x1b" not in html
    return page


@pytest.mark.parametrize("name", RUNS)
def test_every_kind_of_model_is_reported_and_explained(name):
    run = getattr(trained_runs, name)()
    report = page_of("report", run)
    assert {"Training", "Network", "Config"} <= set(report.texts)
    assert ("Predictions" if name in ("regressor", "series") else "Confusion matrix") in report.texts
    assert len(page_of("explain", run, "--limit", 3, "--steps", 4).all("article")) in (3, 4)
    assert "Example 4" in run_command("explain", run, "--steps", 4).stdout


@pytest.mark.parametrize("name", ["pictures", "series"])
def test_png_shows_both_signs(name):
    run_command("explain", getattr(trained_runs, name)(), "--limit", 2, "--out", "found.png")
    pixels = np.asarray(Image.open("found.png").convert("RGB")).astype(int)
    warmth = pixels[..., 0] - pixels[..., 2]
    assert warmth.max() > 150
    assert warmth.min() < -20


def test_png_without_matplotlib_names_the_extra(monkeypatch):
    monkeypatch.setitem(sys.modules, "matplotlib", None)
    assert ".[plots]" in run_command("explain", "--out", "found.png", status=2).stderr


def test_the_worst_mistakes_are_the_mislabelled_pictures():
    run = trained_runs.pictures()
    data, mistakes = np.load(run.parent / "data.npz"), build_report(find_run(run)).reviews["output"].mistakes
    wrong = np.flatnonzero(trainctl.load(run).predict(data["x"]).predictions != data["y"])
    shown = [int(mistake.example.split()[-1]) - 1 for mistake in mistakes]
    assert sorted(shown) == wrong.tolist() != []
    assert [mistake.loss for mistake in mistakes] == sorted((mistake.loss for mistake in mistakes), reverse=True)
    for index, mistake in zip(shown, mistakes, strict=True):
        assert mistake.truth == str(data["y"][index])
        np.testing.assert_array_equal(mistake.image, data["x"][index])


def test_a_taggers_mistakes_name_the_words():
    mistake = build_report(find_run(trained_runs.tagger())).reviews["output"].mistakes[0]
    word = mistake.truth.split()[0]
    assert mistake.truth.startswith(f"{word} → L3")
    assert mistake.guess.startswith(f"{word} → L{len(word)}")


def test_the_scatter_is_in_the_targets_units():
    points = build_report(find_run(trained_runs.regressor())).reviews["output"].scatters["price"]
    assert points.shape == (40, 2)
    assert points.min() > 1100
    np.testing.assert_allclose(points[:, 0], points[:, 1], atol=10)


def test_a_run_without_its_data_or_model_still_has_a_report():
    run = Path(shutil.copytree(trained_runs.classifier(), "run"))
    (run / "config.yaml").write_text((run / "config.yaml").read_text().replace("fruit.csv", "gone.csv"))
    assert "gone.csv" in run_command("report", run).stderr
    assert "Training" in Page((run / "report.html").read_text("utf-8")).texts
    (run / "model.safetensors").unlink()
    assert any("has not ended" in text for text in page_of("report", run).texts)


@pytest.mark.parametrize("values", [[0.5], [0, 0], [1e-30, 3e38], [1, 1 + 2e-16], [-5, 7]])
def test_charts_keep_their_points_inside(values):
    circles = Page(line_chart("loss", {"train": list(enumerate(values, 1))})).all("circle")
    assert len(circles) == len(values)
    assert all(0 < float(circle["cx"]) < 380 and 0 < float(circle["cy"]) < 230 for circle in circles)


def test_inline_pictures_decode_to_their_pixels():
    pixels = signed_colours(np.array([[2.0, 0, -2], [0, 0, 0]]))
    assert pixels[0].tolist() == [list(RAISES), list(NEUTRAL), list(LOWERS)]
    source = Page(image_tag(pixels, "map")).all("img")[0]["src"]
    np.testing.assert_array_equal(Image.open(io.BytesIO(base64.b64decode(source.partition(",")[2]))), pixels)


@pytest.mark.parametrize("width", [20, 80])
@pytest.mark.parametrize(("encoding", "colours"), [("utf-8", "truecolor"), ("utf-8", None), ("ascii", "256")])
def test_explanations_fit_any_terminal(width, encoding, colours):
    weights = np.random.default_rng(0).normal(size=(3, 101, 90))
    panels = [
        Bars.ranked([f"column {number}" for number in range(90)], weights[0, 0]),
        Words("text", ACTIVE, weights[0, 0, :5], " "),
        HeatMap("", "map", weights[0], weights),
        HeatMap("", "map", np.zeros((1, 300)), None),
    ]
    file = io.TextIOWrapper(io.BytesIO(), encoding)
    console = Console(file=file, width=width, color_system=colours, record=True, no_color=False)
    print_explanation(console, Explanation("", "Gradients", "", "", None, [Card(ACTIVE[0], ACTIVE[1], panels)]))
    text = console.export_text()
    assert max(map(len, text.splitlines())) <= width
    assert ACTIVE[0] in text
    assert "\x1b" not in text


def test_users_text_is_inert_in_html_the_terminal_and_png():
    run = trained_runs.hostile()
    shown = [
        run_command("explain", run, "--limit", 8).stdout,
        run_command("predict", run, "--data", run.parent / "table.csv").stdout,
    ]
    shown += ["".join(page_of(command, run).texts) for command in ("report", "explain")]
    for text in shown:
        assert all(inert(active) in text for active in ACTIVE)
        assert not {"\x1b", "\x07"} & set(text)
    assert "<script>" in run_command("compare", run, trained_runs.classifier()).stdout
    run_command("explain", run, "--limit", 2, "--out", "found.png")  # matplotlib would fail on the formula
    assert Image.open("found.png").width > 1000


def test_no_cell_of_a_csv_is_a_formula():
    run = trained_runs.hostile()
    rows = [row | {"size": size} for row in read_csv(run.parent / "table.csv") for size in (-50, 0, 50)]
    run_command("predict", run, "--data", trained_runs.write_csv("new.csv", rows), "--out", "out.csv")
    written = read_csv("out.csv")
    assert "'=1+1" in {row["prediction"] for row in written}
    assert not any(cell[0] in "=+-@" for row in written for cell in (*row, *row.values()))


def test_a_taggers_words_and_tags_stay_text():
    words = [active.replace(" ", "") for active in ACTIVE]
    Path("train.conll").write_text("\n".join(f"{word}\t{word}\nand\t{word}\n" for word in words * 4))
    network = [{"type": "embedding", "output_dim": 4}, trained_runs.dense("auto")]
    config = {"data": {"source": "conll", "train": "train.conll"}, "network": network, "loss": "softmax_cross_entropy"}
    run = trainctl.train(config | {"optimizer": {"type": "adam", "learning_rate": 0.1}, "train": {"epochs": 30}}).run
    run_command("predict", run, "--data", "train.conll", "--out", "out.csv")
    assert read_csv("out.csv")[3]["tokens"] == "'=1+1 and"
    assert read_csv("out.csv")[3]["prediction"].startswith("'=1+1 ")
    for text in run_command("explain", run, "--limit", 5).stdout, "".join(page_of("report", run).texts):
        assert all(inert(word)[:20] in text for word in words)
        assert not {"\x1b", "\x07"} & set(text)


def test_a_pictures_file_name_stays_text():
    Image.new("L", (5, 6)).save("=1+1 [red] $x$.png")
    command = trained_runs.pictures(), "--data", "=1+1 [red] $x$.png"
    run_command("predict", *command, "--out", "out.csv")
    assert read_csv("out.csv")[0]["file"] == "'=1+1 [red] $x$.png"
    assert "=1+1 [red] $x$.png: " in run_command("explain", *command).stdout


def test_dollars_in_a_png_are_drawn_whatever_matplotlibrc_says():
    def ink(title):
        file = io.BytesIO()
        with matplotlib.rc_context({"text.parse_math": True, "text.usetex": True}):
            save_explanation(Explanation("", "", "", "", None, [Card(title, "", [])]), file)
        return (255 - np.asarray(Image.open(file).convert("L"))).sum()

    # As a formula, $x$ would lose both its dollars.
    assert ink("$x$") > ink("$x") > ink("x")


@pytest.mark.parametrize(
    ("text", "safe"),
    [
        ("=A1", "'=A1"),
        ("@x", "'@x"),
        ("-2+3", "'-2+3"),
        (" =1", "' =1"),
        ("a;=1", "a;'=1"),
        ("-1", "-1"),
        *((text, text) for text in ("+", "-", "++", "+/-", "-.5", "-1,5", "-5%", "+44 20 7946 0958")),
        *((text, f"'{text}") for text in ("-A1", "+cmd|x!A0", "--1+1", "-1 -2", "-(1)")),
        ("+;=A1", "'+;'=A1"),
        ("B-LOC", "B-LOC"),
    ],
)
def test_spreadsheet_safe(text, safe):
    assert spreadsheet_safe(text) == safe
