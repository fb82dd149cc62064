"""Times using a model, in a process of its own: using.py TASK SOURCE [DATA]. Prints each turn's seconds as JSON."""

import json
import sys
import time
from collections.abc import Callable

import numpy as np

PROMPT, NEW_TOKENS = [504, 3575, 282, 4649, 314], 64
TURNS = 5
ONNX_BATCHES = (32, 256)  # ONNX Runtime gets the better


def evaluate(config: str, data: str) -> Callable[[int], object]:
    """The validation pass of `trainctl train`, on a config's training data."""
    from trainctl.config import load_config
    from trainctl.runs.setup import build_module, build_task, prepare
    from trainctl.training.evaluation import Evaluator

    loaded = load_config(config, [f"data.train={data}"])
    dataset, network = prepare(loaded)
    objectives = build_task(loaded.config, dataset, network).objectives()
    evaluator = Evaluator(build_module(loaded.config, network), objectives, dataset.splits["train"])
    return lambda turn: evaluator.run()


def predict(run: str, data: str) -> Callable[[int], object]:
    import trainctl

    model, arrays = trainctl.load(run), dict(np.load(data))
    return lambda turn: model.predict(arrays["x"], arrays.get("lengths"))


def onnx_predict(file: str, data: str) -> Callable[[int], object]:
    """Each batch is padded only to its own longest example."""
    import onnxruntime

    session, arrays = onnxruntime.InferenceSession(file), dict(np.load(data))
    x = arrays["x"].astype(np.float32) / 255 if arrays["x"].dtype == np.uint8 else arrays["x"]
    lengths = arrays.get("lengths", np.full(len(x), x.shape[1]))

    def run(turn: int) -> None:
        for rows in np.array_split(np.arange(len(x)), -(-len(x) // ONNX_BATCHES[turn % 2])):
            feeds = {"data": x[rows, : lengths[rows].max()], "lengths": lengths[rows]}
            session.run(None, {each.name: feeds[each.name] for each in session.get_inputs()})

    return run


def generate(run: str) -> Callable[[int], object]:
    from trainctl.inference.sampling import Sampling, sample_ids
    from trainctl.store.model_file import load_model

    model = load_model(run)
    return lambda turn: list(sample_ids(model, PROMPT, NEW_TOKENS, Sampling(temperature=0, context=1024)))


def transformers_generate(name: str) -> Callable[[int], object]:
    import torch
    from transformers import AutoModelForCausalLM

    model = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    options = {"do_sample": False, "min_new_tokens": NEW_TOKENS, "max_new_tokens": NEW_TOKENS}
    return lambda turn: model.generate(torch.tensor([PROMPT]), **options)


if __name__ == "__main__":
    tasks = {task.__name__: task for task in (evaluate, predict, onnx_predict, generate, transformers_generate)}
    work, seconds = tasks[sys.argv[1]](*sys.argv[2:]), []
    for turn in range(TURNS):
        started = time.perf_counter()
        work(turn)
        seconds.append(time.perf_counter() - started)
    print(json.dumps({"seconds": seconds}))
