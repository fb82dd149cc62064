"""Predicting, generating and explaining."""

import json
from collections.abc import Callable
from typing import Any

from case import Case, Lazy, csv, hf, np, ort, pa, pd, trainctl
from makers import MINILM, POOL, SMOLLM, arrays, config, conv, dense, in_torch, layer, sentences, table, tensors


def exported(c: Case) -> Callable[[Any], Any]:
    """ONNX Runtime, as a function from raw rows or texts to probabilities."""
    options = ort.SessionOptions()
    options.intra_op_num_threads = c.threads
    session = ort.InferenceSession("model.onnx", options)
    stored = json.loads(session.get_modelmeta().custom_metadata_map["preprocessing"])
    mean, std = np.array([[f.get("mean", 0), f.get("std", 1)] for f in stored.get("features") or [{}]], "f4").T
    if is_text := "minilm" in c.name:
        tokenizer = Lazy("tokenizers").Tokenizer.from_str(stored["layout"]["tokenizers"]["data"]["definition"])
        tokenizer.enable_padding()

    def run(part: Any) -> Any:
        ids = np.array([found.ids for found in tokenizer.encode_batch(part)]) if is_text else None
        given = {"data": ids, "lengths": (ids > 0).sum(1)} if is_text else {"data": (part - mean) / std}
        (scores,) = session.run(None, given)
        return (weights := np.exp(scores - scores.max(1, keepdims=True))) / weights.sum(1, keepdims=True)

    size = 32 if is_text else 512
    return lambda rows: np.concatenate([run(rows[i : i + size]) for i in range(0, len(rows), size)])


def predicting(c: Case) -> float:
    """From raw inputs to probabilities, with an MLP on arrays, init's network on a table, or MiniLM on texts."""
    (*_, kind, many), width = c.name.split("-"), c.draw(12, 40)
    count, calls = {"minilm": (128, 20), "table": (8192, 300), "predict": (100_000, 300)}[kind]
    count, calls = (count, 1) if many == "many" else (1, calls)
    texts, x = sentences(c, 128, c.draw(20, 60))[:count], c.random.standard_normal((count, width), "f4")
    if c.side == "setup" and kind == "table":
        table(c, 1000, width, False).to_csv("data.csv", index=False)
        c.cli("init --data data.csv --target y --out made.yaml")
    elif c.side == "setup" and kind == "minilm":
        config({"source": "lines", "train": "data.txt"}, [layer("pretrained", model=MINILM), POOL, *dense(2)])
    elif c.side == "setup":
        config(arrays(c, 100, (width,), 5), dense(c.draw(60, 200), c.draw(60, 200), 5))
    elif c.side == "trainctl":
        model, given = trainctl.load("run"), {"table": {f"x{i}": x[:, i] for i in range(width)}, "minilm": texts}
        return c.best(lambda: model.predict(given.get(kind, x)), calls=calls)
    else:
        run = exported(c)
        return c.best(lambda: run(sorted(texts, key=len) if kind == "minilm" else x), calls=calls)
    return c.cli(f"train made.yaml --out run --set train.epochs={int(kind != 'minilm')}", "export run --out model.onnx")


def predicting_a_file(c: Case) -> float:
    if c.side == "setup":
        (frame := table(c, 10**6, c.draw(6, 12), False))[:1000].to_csv("data.csv", index=False)
        csv.write_csv(pa.table(frame.drop(columns="y")), "new.csv")
        config({"source": "table", "train": "data.csv", "target": "y"}, dense(c.draw(40, 90), 2), 1)
        return c.cli("train made.yaml --out run", "export run --out model.onnx", "predict run --data data.csv")
    if c.side == "trainctl":
        return c.cli("predict run --data new.csv --out ours.csv")
    p = exported(c)(pd.read_csv("new.csv", engine="pyarrow" if "arrow" in c.side else "c").to_numpy("f4"))
    found = pd.DataFrame({"prediction": np.array(["no", "yes"])[p.argmax(1)], "p_no": p[:, 0], "p_yes": p[:, 1]})
    csv.write_csv(pa.table(found), "peer.csv") if "arrow" in c.side else found.to_csv("peer.csv", index=False)
    return c.clock()


def generating(c: Case) -> float:
    """A further token of SmolLM2 in float32. `bandwidth` only multiplies a vector by as many weights."""
    count, prompt, is_greedy = c.draw(24, 40), ",".join(map(str, range(c.draw(9, 20)))), c.name == "generate"
    if c.side == "setup" and sentences(c, 100, 20):
        config({"source": "text", "train": "data.txt"}, [layer("pretrained", model=SMOLLM, head=True)], 0, 1)
        return c.cli("train made.yaml --out run")
    if c.side == "bandwidth":
        weights = np.ones((134_515_008 // 576, 576), "f4")
        return c.best(lambda: weights @ weights[0], calls=3)
    if c.side == "trainctl":
        command = f"generate run --prompt {prompt} --seed 0 --temperature {0 if is_greedy else '0.3 --top-p 0.9'}"
        return (c.cli(f"{command} --length {2 + count}", rounds=2) - c.cli(f"{command} --length 2", rounds=2)) / count
    model = hf.AutoModelForCausalLM.from_pretrained(SMOLLM, dtype="float32")
    given = dict(hf.AutoTokenizer.from_pretrained(SMOLLM)(prompt, return_tensors="pt"))
    given |= {} if is_greedy else {"do_sample": True, "temperature": 0.3, "top_p": 0.9, "top_k": 0}
    short = c.best(lambda: model.generate(**given, max_new_tokens=2), 2)
    long = c.best(lambda: model.generate(**given, min_new_tokens=2 + count, max_new_tokens=2 + count), 1)
    return (long - short) / count


def explaining(c: Case) -> float:
    """Integrated gradients in 50 steps. The command's start-up is subtracted."""
    w, side, is_cnn = c.draw(20, 40), c.draw(24, 40), "cnn" in c.name
    layers = [*conv(w, 3), *conv(2 * w, 3, 2), POOL, *dense(5)] if is_cnn else dense(5 * w, 3 * w, 5)
    data = arrays(c, 24, (3, side, side), 5) if is_cnn else arrays(c, 5000, (side,), 5)
    if c.side == "setup":
        return c.cli(f"train {config(data, layers, 1)} --out run")
    if c.side == "trainctl":
        command = "explain run --data data.npz --out why.npz"
        return c.cli(command, rounds=2) - c.cli(f"{command} --limit 1", rounds=2)
    model = in_torch(layers, x := tensors()[0]).eval().requires_grad_(False)
    explain, parts = Lazy("captum.attr").IntegratedGradients(model).attribute, x.split(1 if is_cnn else 50)
    return c.best(lambda: [explain(p, target=model(p).argmax(1), return_convergence_delta=True) for p in parts], 2)
