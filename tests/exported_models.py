"""Exports with their preprocessing, used as the manual says."""

import json

import numpy as np
import onnx
import onnxruntime
from tokenizers import Tokenizer
from trained_runs import run_command


def exported(run="run", second=None):
    """A function from columns to outputs. `second` is the column of a pair's other text."""
    said = run_command("export", run, "--with-preprocessing", "--out", "m.onnx").stdout
    assert "ONNX Runtime agrees with predict" in said
    onnx.checker.check_model(model := onnx.load("m.onnx"), full_check=True)
    assert {node.domain for node in model.graph.node} <= {"", "ai.onnx.ml"}
    session = onnxruntime.InferenceSession("m.onnx")
    files = json.loads(session.get_modelmeta().custom_metadata_map.get("tokenizers", "{}"))
    assert all(file in said for file in files.values())

    def answers(columns):
        feed = {name: np.array(own, object if isinstance(own[0], str) else None) for name, own in columns.items()}
        for name, file in files.items():
            texts = columns[name.partition(".")[0]]
            found = Tokenizer.from_file(file).encode_batch(
                list(zip(texts, columns[second], strict=True)) if second else texts
            )
            for suffix, field in {"": "ids", "_mask": "attention_mask", ".segment": "type_ids"}.items():
                feed[name + suffix] = [getattr(own, field) for own in found]
        values = session.run(None, {own.name: feed[own.name] for own in session.get_inputs()})
        return dict(zip((own.name for own in session.get_outputs()), values, strict=True))

    return answers


def assert_as_predicted(answers, found, prefix=""):
    named = found.numbers() | ({} if found.probabilities is None else {"probabilities": found.probabilities})
    assert {name for name in answers if name.startswith(prefix)} == {prefix + name for name in named}
    for name, wanted in named.items():
        assert answers[prefix + name].shape == wanted.shape
        if wanted.dtype.kind == "f":
            np.testing.assert_allclose(answers[prefix + name], wanted, rtol=1e-5, atol=1e-5)
        else:
            assert answers[prefix + name].tolist() == wanted.tolist()
