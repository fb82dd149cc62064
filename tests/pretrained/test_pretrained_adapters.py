"""LoRA adapters go out to PEFT's files, and come in from them."""

import json
from pathlib import Path

import numpy as np
import pytest
from safetensors.numpy import save_file
from tiny_models import publish, train, trunk
from trained_runs import run_command

from trainctl.core.errors import UsageError
from trainctl.store.model_file import load_model

TEXT = {"source": "text", "train": "text.txt"}
FROZEN = {"match": "trunk.*", "grad_req": "null"}
RULES = [
    FROZEN,
    {"match": "trunk.layers.*", "lora": {"rank": 2}},
    {"match": "*.linear2.weight", "lora": {"rank": 3, "alpha": 5}},
    {"match": "*.lora_b", "init": "xavier"},
]
VALUE = "base_model.model.model.layers.1.self_attn.v_proj.lora_"


def start(out="run", params=(), **layer):
    Path("text.txt").write_text("some text")
    train(TEXT, trunk(head=True, **layer), out=out, params=list(params), overrides=["train.epochs=0"])
    return load_model(out).merged().tensors


def export(*more, status=0):
    return run_command("export", "run", "--format", "peft", "--out", "lora", *more, status=status).stderr


@pytest.mark.parametrize("family", ["qwen2", "gpt2"])
def test_exported_adapters_give_the_run_back(family):
    publish(family)
    tuned = start(params=RULES)
    export()
    assert json.loads(Path("lora/adapter_config.json").read_text())["base_model_name_or_path"] == "model"
    again = start("again", adapter="lora")
    assert again.keys() == tuned.keys()
    for name in tuned:
        np.testing.assert_allclose(again[name], tuned[name], atol=1e-6)
    run_command("export", "run", "--format", "transformers", "--out", "lora")
    assert not list(Path("lora").glob("adapter*"))  # transformers would apply them a second time


def test_adapters_that_are_not_the_whole_change_are_not_exported():
    publish("llama")
    start(params=[FROZEN])
    assert "no LoRA adapters" in export(status=2)
    Path("run").rename("old")
    start(params=[*RULES, {"match": "trunk.norm.weight", "init": "ones"}])
    assert "differs from model in 'trunk.norm.weight'" in export(status=2)
    Path("model").rename("moved")
    assert "Give its place" in export(status=2)


def save_adapter(tensors, **fields):
    Path("lora").mkdir(exist_ok=True)
    save_file(tensors, "lora/adapter_model.safetensors")
    Path("lora/adapter_config.json").write_text(json.dumps({"peft_type": "LORA", "r": 4, "lora_alpha": 6} | fields))


def test_an_adapter_changes_only_its_own_rows_or_is_refused():
    published = publish("llama")
    a, b = (np.random.default_rng(0).normal(size=shape).astype(np.float16) for shape in ((4, 8), (4, 4)))
    save_adapter(pair := {f"{VALUE}A.weight": a, f"{VALUE}B.weight": b}, use_rslora=True, alpha_pattern={"v_proj": 3})
    q, k, v = (published[f"model.layers.1.self_attn.{part}_proj.weight"] for part in "qkv")
    wanted = np.concatenate([q, k, v + 3 / 2 * b.astype(float) @ a])
    np.testing.assert_allclose(start(adapter="lora")["trunk.layers.1.self_attn.in_proj_weight"], wanted, atol=1e-6)
    for tensors, fields, problem in [
        (pair, {"use_dora": True}, "use_dora"),
        (pair, {"init_lora_weights": "pissa"}, "init_lora_weights"),
        (pair, {"r": 2}, "has the shapes"),
        (pair | {"base_model.model.lm_head.weight": a}, {}, "lm_head.weight.*adapt no matrix"),
        (pair | {f"{VALUE}B.weight": b * np.nan}, {}, "NaN"),
    ]:
        save_adapter(tensors, **fields)
        with pytest.raises(UsageError, match=problem):
            start("refused", adapter="lora")
    with pytest.raises(UsageError, match=r"has no adapter_config\.json"):
        start("refused", adapter="model")
