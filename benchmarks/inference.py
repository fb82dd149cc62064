"""Evaluating beside PyTorch, predicting beside ONNX Runtime, and generating beside transformers."""

import sys

from measure import HERE, TRAINCTL, Bench, print_table, run
from speed import peer_epochs
from using import NEW_TOKENS

EVALUATED = ("mlp", "lenet", "lstm", "gru_text", "resnet", "resnet18", "gpt", "minilm")
LANGUAGE_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"


def _seconds(task: str, *files: object) -> float:
    return min(run(sys.executable, "-W", "ignore", HERE / "using.py", task, *files).json["seconds"][1:])


def evaluation(bench: Bench) -> None:
    def row(workload: str) -> list[str]:
        data, folder, exported = bench.data(workload), bench.scratch / "run", bench.scratch / "model.onnx"
        bench.train(workload, "train.epochs=0")
        run(*TRAINCTL, "export", folder, "--out", exported, "--overwrite")
        rounds = [
            (
                _seconds("evaluate", HERE / "configs" / f"{workload}.yaml", data),
                min(peer_epochs("torch_eval", workload, 5)).seconds,
                _seconds("predict", folder, data),
                _seconds("onnx_predict", exported, data),
            )
            for _ in range(bench.rounds)
        ]
        best = [min(column) for column in zip(*rounds, strict=True)]
        pairs = ((f"{ours:.3f} s", f"{peer:.3f} s", f"{peer / ours:.2f}×") for ours, peer in (best[:2], best[2:]))
        return [workload, *(cell for cells in pairs for cell in cells)]

    headers = "workload", "trainctl evaluation", "PyTorch", "speedup", "trainctl prediction", "ONNX Runtime", "speedup"
    print_table(headers, map(row, EVALUATED))


def generation(bench: Bench) -> None:
    network = f"network=[{{type: pretrained, model: {LANGUAGE_MODEL}, head: true}}]"
    bench.train("gpt", network, "train.epochs=0", "params=[{match: '*', grad_req: 'null'}]")
    tasks = ("generate", bench.scratch / "run"), ("transformers_generate", LANGUAGE_MODEL)
    ours, theirs = map(min, zip(*([_seconds(*task) for task in tasks] for _ in range(bench.rounds)), strict=True))
    row = LANGUAGE_MODEL, f"{NEW_TOKENS / ours:.1f}", f"{NEW_TOKENS / theirs:.1f}", f"{theirs / ours:.2f}×"
    print_table(("model", "trainctl", "transformers", "speedup"), [row])
