"""A model's files: what they compute, every way to store the weights, every fault in them, and writing them back."""

import json
import shutil
import subprocess
import sys
from pathlib import Path

import ml_dtypes
import numpy as np
import onnxruntime
import pytest
import yaml
from safetensors.numpy import load_file, save_file
from tiny_models import CONFIGS, PREPROCESSORS, arrays, config_for, labelled_lines, publish, train, trunk
from trained_runs import run_command

import trainctl
from trainctl.core.errors import UsageError

UNTRAINED = ["train.epochs=0"]
LORA = [{"match": "trunk.*", "grad_req": "null"}, {"match": "trunk.layers.*", "lora": {"rank": 2}}]


def tensors_of(run):
    return load_file(f"{run}/model.safetensors")


def layer_output(run, layer="trunk"):
    run_command("predict", run, "--data", "data.npz", "--layer", layer, "--out", "found.npz")
    return np.load("found.npz")["outputs"]


def edit_config(**changes):
    Path("model/config.json").write_text(json.dumps(json.loads(Path("model/config.json").read_text()) | changes))


@pytest.mark.parametrize("family", CONFIGS)
def test_a_family_computes_what_transformers_does(family):
    """make_expected.py stored its outputs."""
    publish(family)
    arrays(family)
    x, expected = np.load("data.npz")["x"], np.load(Path(__file__).with_name("expected.npz"))
    for head in (False, True):
        wanted = expected[f"{family} {'logits' if head else 'last_hidden_state'}"]
        found = trainctl.Module([trunk(head=head)], x.shape[1:]).forward(x)
        np.testing.assert_allclose(found, wanted, rtol=0, atol=1e-5 * np.abs(wanted).max())


@pytest.mark.parametrize("family", CONFIGS)
def test_an_untrained_export_is_the_published_model(family):
    published = publish(family)
    train(arrays(family), trunk(head=True), loss="output_sum", overrides=UNTRAINED)
    run_command("export", "run", "--format", "transformers", "--out", "exported")
    exported = {name: values for name, values in tensors_of("exported").items() if "num_batches" not in name}
    if prefix := {"xlm-roberta": "roberta", "mpnet": "mpnet"}.get(family):
        published[f"{prefix}.embeddings.position_embeddings.weight"][:2] = 0  # no real token reads these
    if family == "gemma3_text":  # a run holds 1 + w, which is all that the model uses
        published |= {name: (values + 1) - 1 for name, values in published.items() if "norm" in name}
    if family == "dinov2":
        edit_config(use_mask_token=False)
    np.testing.assert_equal(exported, published)
    for file in Path("model").glob("*.json"):
        assert json.loads(Path("exported", file.name).read_text()) == json.loads(file.read_text())


@pytest.mark.parametrize(("family", "base_class"), [("llama", "LlamaModel"), ("gemma3_text", "Gemma3TextModel")])
def test_an_export_has_its_adapters_merged_and_no_head(family, base_class):
    publish(family)
    train(arrays(family), params=LORA, overrides=["train.epochs=3"])
    assert (
        "Layers not exported: 'global_avg_pool1', 'out'"
        in run_command("export", "run", "--format", "transformers", "--layer", "trunk", "--out", "tuned").stdout
    )
    assert json.loads(Path("tuned/config.json").read_text())["architectures"] == [base_class]
    for model in ("tuned", "model"):
        train(arrays(family), trunk(model), loss="output_sum", out=f"from-{model}", overrides=UNTRAINED)
    np.testing.assert_allclose(layer_output("from-tuned"), layer_output("run"), atol=1e-5)
    assert np.abs(layer_output("from-model") - layer_output("run")).max() > 0.01


def test_an_export_replaces_only_an_earlier_export():
    publish("bert")
    train(arrays("bert"), trunk(head=True), overrides=UNTRAINED)

    def export(folder, *more, status=0):
        return run_command("export", "run", "--format", "transformers", "--out", folder, *more, status=status).stderr

    export("out")
    Path("out/README.md").write_text("mine")
    export("out")
    Path("out/config.json").write_text("{}")
    assert "config.json exists, and was not exported by trainctl" in export("out", status=2)
    assert Path("out/config.json").read_text() == "{}"
    export("out", "--overwrite")
    assert Path("out/README.md").read_text() == "mine"
    assert "contains a run" in export("run", "--overwrite", status=2)
    assert "the run starts from" in export("model", "--overwrite", status=2)
    assert "is an export" in run_command("predict", "out", "--data", "data.npz", status=2).stderr


@pytest.mark.parametrize("dtype", [np.float16, ml_dtypes.bfloat16])
def test_shards_of_half_precision_with_old_names(dtype):
    rounded = {name: values.astype(dtype) for name, values in publish("bert").items()}
    save_file({name: values.astype(np.float32) for name, values in rounded.items()}, "model/model.safetensors")
    train(arrays("bert"), out="whole", overrides=UNTRAINED)
    Path("model/model.safetensors").unlink()
    old = {name.replace("Norm.weight", "Norm.gamma").replace("Norm.bias", "Norm.beta"): name for name in rounded}
    shards = {name: f"part{at % 3}.safetensors" for at, name in enumerate(old)}
    for shard in set(shards.values()):
        save_file({name: rounded[old[name]] for name in shards if shards[name] == shard}, f"model/{shard}")
    Path("model/model.safetensors.index.json").write_text(json.dumps({"weight_map": shards}))
    train(arrays("bert"), out="sharded", overrides=UNTRAINED)
    np.testing.assert_equal(tensors_of("sharded"), tensors_of("whole"))


def resave(change):
    save_file({name: change(values) for name, values in tensors_of("model").items()}, "model/model.safetensors")


def index_of(shard):
    Path("model/model.safetensors").rename("outside.safetensors")
    Path("model/model.safetensors.index.json").write_text(json.dumps({"weight_map": {"a": shard}}))


WEIGHTS = Path("model/model.safetensors")
FAULTS = {
    "is truncated": lambda: WEIGHTS.write_bytes(WEIGHTS.read_bytes()[:-9]),
    "a pickle can run code": lambda: WEIGHTS.rename("model/pytorch_model.bin"),
    "files beside it": lambda: index_of("../outside.safetensors"),
    "Cannot read .*gone.safetensors": lambda: index_of("gone.safetensors"),
    "contains NaN": lambda: resave(lambda values: values * np.nan),
    "has the type I8": lambda: resave(lambda values: values.astype(np.int8)),
    "has no config.json": lambda: Path("model/config.json").unlink(),
    "config.json is damaged": lambda: Path("model/config.json").write_text('{"model_type": "be'),
    "has no tokenizer.json": lambda: Path("model/tokenizer.json").unlink(),
    "tokenizer.json is damaged": lambda: Path("model/tokenizer.json").write_text("{}"),
    "has ids up to 16": lambda: edit_config(vocab_size=10),
    'the model_type "t5"': lambda: edit_config(model_type="t5"),
    'position_embedding_type: "relative_key"': lambda: edit_config(position_embedding_type="relative_key"),
    "llama3 needs a factor": lambda: edit_config(model_type="llama", rope_scaling={"rope_type": "llama3"}),
    "layer_types does not have": lambda: edit_config(model_type="modernbert", layer_types=["full_attention"]),
    'local_rope_type: "linear"': lambda: edit_config(
        model_type="gemma3_text", rope_parameters={"sliding_attention": {"rope_type": "linear"}}
    ),
    "final_logit_softcapping: 30": lambda: edit_config(model_type="gemma3_text", final_logit_softcapping=30),
    "relative_attention_num_buckets: 8": lambda: edit_config(model_type="mpnet", relative_attention_num_buckets=8),
    "quantization_config": lambda: edit_config(quantization_config={"bits": 4}),
    "<= 1000 .*num_hidden_layers": lambda: edit_config(num_hidden_layers=10**9),
    ">= 1 .*hidden_size": lambda: edit_config(hidden_size=-8),
    "Expected `int`.*hidden_size": lambda: edit_config(hidden_size="large"),
    r"requires \(20, 4194304\)": lambda: edit_config(hidden_size=2**22),
    "heads, which do not divide": lambda: edit_config(num_attention_heads=3),
    "is missing tensors .*layer.2": lambda: edit_config(num_hidden_layers=3),
    r"has the shape \(11, 8\).* requires \(12, 8\)": lambda: edit_config(intermediate_size=12),
    "does not exist": lambda: shutil.rmtree("model"),
}


@pytest.mark.parametrize("message", FAULTS)
def test_a_faulty_model_is_refused_before_anything_is_written(message):
    publish("bert")
    FAULTS[message]()
    with pytest.raises(trainctl.TrainctlError, match=message):
        train(labelled_lines(), trunk("./model"), "first_step", {"type": "dense", "units": "auto"})
    assert not Path("run").exists()


def test_what_a_model_cannot_do_is_refused():
    publish("bert", architectures=["BertForSequenceClassification"])
    with pytest.raises(UsageError, match="sees later steps"):
        train(labelled_lines() | {"source": "text"}, trunk(), {"type": "dense", "units": "auto"})
    with pytest.raises(UsageError, match="cannot be inside a block"):
        train(arrays("bert"), {"type": "block", "layers": [trunk()]})
    edit_config(architectures=["BertForQuestionAnswering"])
    with pytest.raises(UsageError, match="BertForQuestionAnswering, whose head is not implemented"):
        train(arrays("bert"), trunk(head=True))


def test_a_run_needs_its_model_no_more_and_resumes_to_the_same_bits():
    publish("bert")
    rules, longer = [{"match": "trunk.embedding.*", "grad_req": "null"}], ["train.epochs=2"]
    train(labelled_lines(), params=rules, out="whole", overrides=longer)
    train(labelled_lines(), params=rules, out="stopped", overrides=[*longer, "train.max_updates=4"])
    train(labelled_lines(), params=rules, out="from-the-start", overrides=UNTRAINED)
    shutil.rmtree("model")
    for run in ("stopped", "from-the-start"):
        trainctl.train(out=run, resume=True, overrides=[*longer, "train.max_updates=null"])
        np.testing.assert_equal(tensors_of(run), tensors_of("whole"))
    alone = shutil.move("whole/model.safetensors", "alone.safetensors")
    assert trainctl.load(alone).predict(["so great"]).outputs.shape == (1, 2)


def test_a_rule_and_init_from_win_over_published_weights():
    published = publish("bert")
    train(labelled_lines(), out="first")
    rules = [{"match": "trunk.layers.1.linear2.weight", "init": "zeros"}]
    train(labelled_lines(), params=rules, init_from={"path": "first", "match": "out.*"}, overrides=UNTRAINED)
    found = tensors_of("run")
    assert not found["trunk.layers.1.linear2.weight"].any()
    np.testing.assert_equal(found["trunk.embedding.weight"], published["bert.embeddings.word_embeddings.weight"])
    np.testing.assert_equal(found["out.weight"], tensors_of("first")["out.weight"])
    train(labelled_lines(), init_from="first", out="again", overrides=UNTRAINED)
    np.testing.assert_equal(tensors_of("again"), tensors_of("first"))


@pytest.mark.parametrize("family", ["bert", "vit", "mpnet", "dinov2"])
def test_python_onnx_and_grad_check_see_the_same_model(family):
    publish(family, "project/model", num_hidden_layers=1)
    config = config_for(arrays(family) | {"train": "../data.npz"}, trunk(head=True))
    Path("project/config.yaml").write_text(yaml.safe_dump(config))
    run_command("train", "project/config.yaml", "--out", "run", "--set", *UNTRAINED)
    x = np.load("data.npz")["x"].astype(np.float32 if family in PREPROCESSORS else np.int64)
    wanted = trainctl.load("run").predict(x).outputs
    module = trainctl.Module([trunk("project/model", head=True)], x.shape[1:])
    np.testing.assert_allclose(module.forward(x), wanted, atol=1e-6)
    run_command("export", "run", "--out", "model.onnx")
    np.testing.assert_allclose(onnxruntime.InferenceSession("model.onnx").run(None, {"data": x})[0], wanted, atol=1e-5)
    assert "trunk.layers.0.self_attn" in run_command("grad-check", "run", "--mode", "eval", "--json").stdout


def test_layers_that_share_a_relative_bias_are_explained():
    publish("mpnet")
    train(arrays("mpnet"), trunk(head=True), overrides=UNTRAINED)
    run_command("explain", "run", "--data", "data.npz", "--out", "found.npz")  # which checks that they add up
    assert np.load("found.npz")["attributions"].any()


def test_a_plain_config_imports_none_of_it():
    Path("config.yaml").write_text(yaml.safe_dump(config_for(arrays("vit"), {"type": "dense", "units": 2})))
    program = "import sys, trainctl; trainctl.train('config.yaml'); print(*sys.modules)"
    modules = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True, check=True).stdout.split()
    assert "trainctl.runs.loop" in modules
    assert not {"huggingface_hub", "tokenizers", "trainctl.pretrained.hub", "trainctl.runs.pretrained"} & {*modules}


def test_a_resumed_runs_model_may_move_but_not_be_another():
    publish("bert")
    train(labelled_lines(), overrides=UNTRAINED)
    with pytest.raises(UsageError, match=r"change of network\.trunk\.model"):
        trainctl.train(out="run", resume=True, overrides=["network.trunk.model=./other"])
    moved = ["network.trunk.model=./elsewhere/model", "train.epochs=1", "train.max_updates=1"]
    assert trainctl.train(out="run", resume=True, overrides=moved).updates == 1


def test_the_model_file_does_not_tell_where_the_pretrained_model_is():
    publish("bert")
    described = json.loads(Path("model/config.json").read_text())
    Path("model/config.json").write_text(json.dumps(described | {"_name_or_path": str(Path("model").absolute())}))
    train(arrays("bert"), overrides=UNTRAINED)
    run_command("export", "run", "--out", "model.onnx")
    run_command("report", "run", "--out", "report.html")
    for name in ("run/model.safetensors", "model.onnx", "report.html"):
        assert Path.cwd().name.encode() not in Path(name).read_bytes()
