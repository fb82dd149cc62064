"""`serve` answers as `predict` does, whatever else it is asked at the same time."""

import asyncio
import base64
import builtins
import json
import re
import signal
import socket
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import jsonschema
import numpy as np
import pytest
import trained_runs as runs
from PIL import Image
from servers import Client, served

import trainctl
from trainctl.inference.model import Model
from trainctl.serving.batching import Batcher
from trainctl.store.model_file import load_model

FLAT = {"area": 70, "share": 0.5, "rate": "9%", "town": "Oslo", "floor": 2, "agent": 8, "listed": "2021-05-06"}
FRUIT = [{"weight": 120.5, "farm": "north", "noise": None}, {"weight": "190", "farm": "west", "noise": 1, "more": [1]}]


def predicted(run, data, *more):
    return list(
        map(
            json.loads, runs.run_command("predict", run, "--data", data, "--format", "jsonl", *more).stdout.splitlines()
        )
    )


def assert_alike(found, expected):
    def rounded(value):
        return json.loads(json.dumps(value), parse_float=lambda text: pytest.approx(float(text), rel=1e-4, abs=1e-6))

    assert found == rounded(expected)


def assert_described(client, rows, answers):
    schemas = client.ask("/openapi.json")["components"]["schemas"]
    jsonschema.validate(rows[0], schemas["Row"])
    jsonschema.validate(answers[0], schemas["Prediction"])


@pytest.mark.parametrize(
    ("run", "rows", "lines"),
    [
        (runs.classifier, FRUIT, json.dumps),
        (runs.regressor, FRUIT, json.dumps),
        (runs.sentiment, ["so very great", "awful"], str),
        (runs.tagger, ["the film was great", "so"], str),
        (runs.language_model, ["abcab"], None),
    ],
)
def test_answers_are_those_of_predict_and_fit_the_description(run, rows, lines):
    Path("new").write_text("\n".join(map(lines or str, rows)))
    with served(run()) as client:
        answers = client.ask("/predict", rows)
        assert answers == predicted(run(), "new")
        assert_described(client, rows, answers)


def test_forecasts_keep_to_their_own_rows():
    days = np.arange("2024-01-01", "2024-02-10", dtype="M8[D]").astype(str).tolist()
    rows = [
        {"shop": shop, "day": day, "sold": size + at % 7}
        for shop, size in (("a", 9), ("b", 90))
        for at, day in enumerate(days)
    ]
    runs.run_command("init", "--data", runs.write_csv("sales.csv", rows), "--target", "sold", "--forecast", 3)
    runs.run_command("train", "config.yaml", "--out", "run", "--set", "train.epochs=1")
    expected = predicted("run", "sales.csv")
    with served(Path("run")) as client, ThreadPoolExecutor(2) as clients:
        halves = clients.map(client.ask, ["/predict"] * 2, (rows[:40], rows[40:]))
        assert_alike(list(halves), [expected[:40], expected[40:]])
        assert_alike(client.ask("/forecast", rows), predicted("run", "sales.csv", "--future"))
        assert_alike(answers := client.ask("/predict", rows), expected)
        assert_described(client, rows, answers)
        assert "same time" in str(client.ask("/predict", rows + rows, 400))


def test_arrays_of_any_length_are_rows():
    x = np.random.default_rng(0).normal(size=(2, 5, 2))
    np.savez("new.npz", x=x, lengths=[5, 2])
    with served(runs.series()) as client:
        answers = client.ask("/predict", rows := [x[0].tolist(), x[1, :2].tolist()])
        assert answers == predicted(runs.series(), "new.npz")
        assert client.ask("/predict", [{"data": row} for row in rows]) == answers
        assert_described(client, rows, answers)
        for bad in ([[]], [None], ["x.npy"], [{"y": [1]}], [[[1, 2], [3]]], [[[1, "a"]]], [[[1, 2]], 3]):
            client.ask("/predict", bad, 400)


@pytest.mark.parametrize(
    ("run", "good", "bad"),
    [
        # In one table, 120,5 would show the decimal mark of 1,205, and an absent column would be a gap.
        (
            runs.classifier,
            [[FRUIT[0] | {"weight": "120,5"}], [FRUIT[0] | {"weight": "1,205"}], FRUIT, FRUIT[:1]],
            [[{"weight": 1}], [7]],
        ),
        (
            runs.flats,
            [[FLAT], [FLAT | {"agent": "new"}, FLAT]],
            [[FLAT | {"listed": "3/4/2021"}], [FLAT | {"area": 1e200}]],
        ),
        (runs.tagger, [["the film"], [["so", "very", "great"], ["was"]], ["awful, so"]], [[1], [[]]]),
        (runs.gpt, [["abc"], ["ab", "cabda"]], [["abcabd" * 2]]),  # which only the network refuses
    ],
)
def test_requests_share_a_pass_and_get_what_each_gets_alone(run, good, bad, monkeypatch):
    async def together(requests):
        batcher = Batcher(stored, 1)
        answers = await asyncio.gather(*(batcher.answer(rows, 0) for rows in requests), return_exceptions=True)
        return [str(own) if isinstance(own, trainctl.TrainctlError) else own for own in answers]

    stored, requests = load_model(run()), [good[0], *bad, *good[1:]]
    alone = [asyncio.run(together([rows]))[0] for rows in requests]
    assert [isinstance(own, str) for own in alone] == [rows in bad for rows in requests]
    assert_alike(asyncio.run(together(requests)), alone)
    passes, forward = [], Model._forward
    monkeypatch.setattr(Model, "_forward", lambda model, examples: passes.append(1) or forward(model, examples))
    asyncio.run(together(good * 5))
    assert len(passes) == 1 + (run is runs.tagger)  # raw sentences and lists of tokens go apart


def test_bad_requests_are_told_why():
    with served(runs.classifier(), most_bytes=50_000) as client:
        assert client.ask("/predict", []) == [] and client.ask("/health") == {"status": "ok"}
        assert client.ask("/predict", json.dumps(FRUIT).replace("null", "NaN").encode("utf-8-sig")) == client.ask(
            "/predict", FRUIT
        )
        for body, status, cause in [
            ([FRUIT[0], FRUIT[0] | {"weight": "heavy"}], 400, "example 2 .*column 'weight': 'heavy' is not a number"),
            ([{"weight": 1, "noise": 2}], 400, "has no column 'farm'"),
            (FRUIT[0], 400, "must be a list of rows"),
            (b'[{"weight": 1,}]', 400, "line 1, character .* no trailing comma"),
            (b"", 400, "must be JSON"),
            (b'["\xff"]', 400, "not in UTF-8"),
            (b"[" * 20_000, 400, "nested too deeply"),
            (b'[{"noise": 1, "farm": "a", "weight": ' + b"[" * 600 + b"]" * 600 + b"}]", 400, "nested too deeply"),
            ([0] * 10_001, 400, "the limit is 10,000"),
            (b" " * 50_001, 413, "--max-body, 50,000 bytes"),
            (iter([b" " * 30_000] * 2), 413, "--max-body"),
            (None, 405, "POST /predict"),
        ]:
            assert re.search(cause, client.ask("/predict", body, status))
        assert "POST /predict" in client.ask("/v1/chat/completions", {}, 404)


@pytest.mark.parametrize("source", ["table", "images"])
def test_an_image_is_sent_as_its_content_and_no_path_is_opened(source, monkeypatch):
    random, files = np.random.default_rng(0), [f"photos/{'ab'[at % 2]}/{at}.png" for at in range(4)]
    for file in files:
        Path(file).parent.mkdir(parents=True, exist_ok=True)
        Image.fromarray(random.integers(0, 256, (5, 6), np.uint8)).save(file)
    Path("photo").write_bytes(content := Path(files[0]).read_bytes())
    Path("photos/copy1").write_bytes(content)  # whose path is valid base64
    runs.write_csv("table.csv", [{"photo": file, "kind": file[7]} for file in files])
    data = {"source": "table", "train": "table.csv", "target": "kind", "image_columns": ["photo"]}
    network = [runs.dense(2, inputs=["photo" if source == "table" else "data"])]
    data = (data if source == "table" else {"source": "images", "train": "photos"}) | {"shape": [1, 5, 6]}
    config = {"data": data, "network": network, "loss": "softmax_cross_entropy", "optimizer": "sgd"}
    trainctl.train(config | {"train": {"epochs": 0}}, "run")
    expected = predicted("run", "table.csv" if source == "table" else files[0])[0]["probabilities"]

    def row(cell, key="photo"):
        return [{key: cell}] if source == "table" else [cell]

    opened, real_open, encoded = [], open, base64.b64encode(content).decode()
    with served("run") as client:
        for cell in (encoded, f"data:image/png;base64,{encoded}"):
            assert_alike((answers := client.ask("/predict", row(cell)))[0]["probabilities"], expected)
        assert_described(client, row(encoded), answers)
        monkeypatch.setattr(
            builtins, "open", lambda path, *a, **k: opened.append(str(path)) or real_open(path, *a, **k)
        )
        for path in (files[0], str(Path(files[0]).absolute()), "photo", f"file:{files[0]}", f"data:,{files[0]}"):
            for rows in (row(path), row(path, " PHOTO"), [path]):
                assert "opens no paths" in client.ask("/predict", rows, 400)
        for rows in ([{"data": files[0]}], [{"x": files[0]}], [[files[0]]], row([files[0]]), [[0], files[0]]):
            client.ask("/predict", rows, 400)
        assert "is not an image" in client.ask("/predict", row("photos/copy1"), 400)
        assert "damaged image" in client.ask("/predict", row(encoded[:72]), 400)
    assert not [path for path in opened if "photo" in path]


@pytest.mark.skipif(sys.platform == "win32", reason="needs SIGTERM")
def test_the_command_listens_on_loopback_and_finishes_its_requests_on_sigterm():
    words = [sys.executable, "-m", "trainctl", "serve", runs.classifier(), "--port", "0"]
    with subprocess.Popen(words, stderr=subprocess.PIPE, text=True) as server:
        try:
            line = next(line for line in server.stderr if line.startswith("Serving"))
            client, body = Client(int(re.search(r"http://127\.0\.0\.1:(\d+)/predict", line)[1])), json.dumps(FRUIT)
            expected = client.ask("/predict", FRUIT)
            assert "Choose another" in runs.run_command(*words[3:-1], client.port, status=2).stderr
            with client.connection() as connection, client.connection() as idle:
                connection.request("POST", "/predict", body[:9], {"Content-Length": len(body)})
                idle.request("GET", "/health")
                idle.getresponse().read()
                server.send_signal(signal.SIGTERM)
                assert idle.sock.recv(1) == b""  # so it has begun to stop
                connection.send(body[9:].encode())
                assert json.load(connection.getresponse()) == expected
            assert server.wait(60) == 0
            with pytest.raises(ConnectionRefusedError):
                socket.create_connection(("127.0.0.1", client.port))
        finally:
            server.kill()
