"""Each field of a model's files is honoured, as its own library does, or is refused by name."""

import json
from pathlib import Path

import numpy as np
import pytest
import settings_cases as cases
import yaml
from safetensors.numpy import load_file, save_file
from settings_cases import TEXTS, write_files
from tiny_models import END, WORD_PIECES, byte_tokenizer, config_for, labelled_lines, publish, train, trunk
from trained_runs import run_command, write_csv

import trainctl
from trainctl.config import load_config
from trainctl.inference.generate import generate
from trainctl.runs.setup import prepare
from trainctl.store.model_file import load_model

EXPECTED = np.load(Path(__file__).with_name("expected.npz"))
UNTRAINED = ["train.epochs=0"]
IMAGES = {"source": "images", "train": "images"}


def table():
    write_csv("data.csv", [{"text": text, "label": "ab"[at % 2]} for at, text in enumerate(TEXTS)])
    return {"source": "table", "train": "data.csv", "target": "label", "text_columns": "text"}


def running_text():
    Path("text.txt").write_text("to the top " * 9)
    return {"source": "text", "train": "text.txt", "sequence_length": 8}


def inputs(data, *layers):
    return prepare(load_config(config_for(data, *layers)))[0].splits["train"].inputs["data"]


def layer_output(run="run"):
    run_command("predict", run, "--data", "data.csv", "--layer", "trunk", "--out", "found.npz")
    return np.load("found.npz")["outputs"]


@pytest.mark.parametrize("name", cases.VARIANTS)
def test_a_familys_options_give_the_states_that_transformers_does(name):
    family, changes, x = cases.VARIANTS[name]
    publish(family, **changes)
    np.testing.assert_allclose(trainctl.Module([trunk()], x.shape[1:]).forward(x)[:, -9:], EXPECTED[name], atol=2e-5)


def test_an_added_token_without_a_row_is_ordinary_text():
    cases.tokenizer_config("qwen3", tokenizer_class="PreTrainedTokenizerFast")()
    tokenizer = byte_tokenizer()
    wanted = tokenizer.encode(TEXTS[1]).ids
    tokenizer.add_special_tokens(["<a>", "<b>", "<new>"])  # the model has rows for two more
    tokenizer.save("model/tokenizer.json")
    assert inputs(table()).padded(np.array([1]))[0].tolist() == wanted


def test_a_field_inside_the_rotary_settings_can_be_ignored():
    publish("qwen2"), publish("qwen2", "plain")
    config = json.loads(Path("model/config.json").read_text())
    write_files({"config.json": config | {"rope_scaling": {"type": "yarn", "factor": 4.0}}})
    with pytest.raises(trainctl.TrainctlError, match=r'rope_type: "yarn".*ignore_fields: \[rope_type\]'):
        trainctl.Module([trunk()], (5,))
    x, layers = np.arange(5)[None], (trunk(ignore_fields=["rope_type"]), trunk("plain"))
    np.testing.assert_equal(*(trainctl.Module([layer], (5,)).forward(x) for layer in layers))


@pytest.mark.parametrize("name", cases.TOKENIZERS)
def test_a_tokenizers_settings_give_the_ids_that_transformers_does(name):
    cases.TOKENIZERS[name]()
    column = inputs(table())
    found = np.concatenate([column.padded(np.array([index]))[0] for index in range(len(TEXTS))])
    assert found.tolist() == EXPECTED[name].tolist()


@pytest.mark.parametrize("name", cases.CLASSIFIERS)
def test_a_classifier_gives_the_scores_that_transformers_does(name):
    cases.CLASSIFIERS[name]()
    train(table(), trunk(head=True), overrides=UNTRAINED)
    np.testing.assert_allclose(layer_output(), EXPECTED[name], atol=1e-5)


def test_ids_that_end_in_a_classifiers_padding_need_lengths():
    cases.CLASSIFIERS["padding is the end"]()
    arrays = {"x": np.array([[5, 6, END], [7, 8, 9]]), "y": np.arange(2)}
    np.savez("padded.npz", **arrays), np.savez("marked.npz", **arrays, lengths=[2, 3])
    with pytest.raises(trainctl.TrainctlError, match=r"pad_token_id.*`lengths`"):
        inputs({"source": "npz", "train": "padded.npz"}, trunk(head=True))
    assert inputs({"source": "npz", "train": "marked.npz"}, trunk(head=True)).lengths.tolist() == [2, 3]


@pytest.mark.parametrize("name", cases.SENTENCES)
def test_a_sentence_models_head_gives_its_vectors_and_so_does_its_export(name):
    cases.SENTENCES[name]()
    output = {"type": "dense", "units": "auto"}
    train(table(), trunk(head=True), output, overrides=UNTRAINED)
    np.testing.assert_allclose(layer_output(), EXPECTED[name], atol=1e-5)
    for _ in range(2):
        run_command("export", "run", "--format", "transformers", "--layer", "trunk", "--out", "tuned")
    train(table(), trunk("tuned", head=True), output, out="again", overrides=UNTRAINED)
    np.testing.assert_allclose(layer_output("again"), EXPECTED[name], atol=1e-5)


@pytest.mark.parametrize(
    ("name", "layers"), [("first", ["first_step", "l2_normalize"]), ("last", ["last_step"]), ("dense", [])]
)
def test_init_pools_as_a_sentence_model_does_and_cuts_no_text(name, layers):
    cases.SENTENCES[name]()
    words = np.random.default_rng(0).choice(WORD_PIECES[4:10], (40, 8))
    write_csv("data.csv", [{"body": " ".join(text), "team": "ab"[at % 2]} for at, text in enumerate(words)])
    run_command("init", "--data", "data.csv", "--target", "team", "--pretrained", "model")
    config = yaml.safe_load(Path("config.yaml").read_text())
    first, *pooling, _ = config["network"]
    assert [layer if isinstance(layer, str) else layer["type"] for layer in pooling] == layers
    assert first.get("head", False) == (not layers)
    assert "max_length" not in config["data"]
    assert trainctl.train("config.yaml", "run", ["train.epochs=1"]).updates > 0


@pytest.mark.parametrize("name", cases.GENERATIONS)
def test_generate_follows_the_models_settings(name):
    cases.writer(cases.GENERATIONS[name])
    train(running_text(), trunk(head=True), overrides=UNTRAINED)
    wanted = cases.PROMPT + byte_tokenizer().decode(EXPECTED[name].tolist(), skip_special_tokens=False)
    assert "".join(generate(load_model("run"), cases.PROMPT)) == wanted


@pytest.mark.parametrize("fields", [{"top_k": 1}, {"top_p": 1e-6}, {"min_p": 1.0}, {"temperature": 1e-6}])
def test_the_models_sampling_is_the_default_and_options_win(fields):
    cases.writer(fields | {"do_sample": True})
    train(running_text(), trunk(head=True), overrides=UNTRAINED)

    def written(*options):
        return run_command("generate", "run", "--prompt", "to", "--seed", 1, *options).stdout

    assert written() == written("--temperature", 0)
    if "min_p" not in fields:
        assert written() != written("--temperature", 1, "--top-k", 200, "--top-p", 1)


@pytest.mark.parametrize("name", cases.PROCESSORS)
def test_images_are_prepared_as_transformers_does(name):
    cases.image_model(cases.PROCESSORS[name])
    np.testing.assert_allclose(cases.thinned(inputs(IMAGES).values[0]), EXPECTED[name], atol=1e-5)


def test_an_image_that_is_not_resized_is_not_cropped_either():
    image = cases.image_model({"do_resize": False, "size": 16, "do_normalize": False})
    with pytest.raises(trainctl.TrainctlError, match=r"do_resize: false.*data.shape"):
        inputs(IMAGES)
    found = inputs(IMAGES | {"shape": [40, 71]}).values[0]
    np.testing.assert_allclose(found, np.array(image).transpose(2, 0, 1) / 255, atol=1e-6)


@pytest.mark.parametrize(
    ("family", "file", "field", "value"),
    [
        ("llama", "config.json", "is_causal", False),
        ("bert", "config.json", "is_causal", True),
        ("llama", "config.json", "sliding_window", 4),
        ("bert", "config.json", "auto_map", {"AutoModel": "own.Model"}),
        ("bert", "config.json", "tokenizer_class", "BertJapaneseTokenizer"),
        ("vit", "config.json", "head_dim", 2),
        ("bert", "tokenizer_config.json", "tokenizer_class", "BertweetTokenizer"),
        ("bert", "tokenizer_config.json", "word_tokenizer_type", "mecab"),
        ("llama", "tokenizer_config.json", "add_bos_token", False),
        ("llama", "tokenizer_config.json", "add_eos_token", True),
        ("llama", "generation_config.json", "num_beams", 4),
        ("llama", "generation_config.json", "stop_strings", ["."]),
        ("llama", "config.json", "typical_p", 0.5),
        ("vit", "preprocessor_config.json", "do_pad", True),
        ("vit", "preprocessor_config.json", "do_flip_channel_order", True),
        ("bert", "sentence_bert_config.json", "tokenizer_args", {"padding_side": "left"}),
        ("bert", "config_sentence_transformers.json", "default_prompt_name", "query"),
        ("bert", "config_sentence_transformers.json", "truncate_dim", 4),
    ],
)
def test_a_field_that_is_not_implemented_is_refused_by_name_until_it_is_ignored(family, file, field, value):
    if family == "vit":
        cases.image_model({})
        Path("model").rename("unused")
    publish(family)
    before = json.loads(Path("model", file).read_text()) if Path("model", file).exists() else {}
    prompts = {"prompts": {"query": "query: "}} if "transformers" in file else {}
    write_files({file: before | prompts | {field: value}})
    data = {"vit": lambda: IMAGES, "bert": labelled_lines, "llama": running_text}[family]()
    with pytest.raises(trainctl.TrainctlError, match=rf"has {field}: .* in its {file}.*ignore_fields: \[{field}\]"):
        inputs(data, trunk(head=True))
    assert len(inputs(data, trunk(head=True, ignore_fields=[field]))) > 0


@pytest.mark.parametrize(
    ("files", "message"),
    [
        ({"1_Pooling/config.json": {"pooling_mode_weightedmean_tokens": True}}, "pooling_mode_weightedmean_tokens"),
        ({"1_Pooling/config.json": {"pooling_mode": ["cls", "median"]}}, 'pooling_mode: "median"'),
        ({"2_Dense/config.json": {"out_features": 5, "use_residual": True}}, "use_residual"),
        ({"2_Dense/config.json": {"out_features": 5, "activation_function": "my.Own"}}, "my.Own"),
        ({"modules.json": [{"type": "sentence_transformers.models.LSTM"}]}, "LSTM"),
        ({"modules.json": "[{"}, "modules.json"),
    ],
)
def test_a_sentence_module_that_is_not_implemented_is_refused(files, message):
    cases.SENTENCES["dense"]()
    write_files(files)
    labelled_lines()
    assert message in run_command("init", "--data", "lines.txt", "--pretrained", "model", status=2).stderr


def test_a_tied_matrix_may_have_either_name_but_not_two_values():
    tensors = publish("llama", tie_word_embeddings=True)
    table, layers, x = tensors.pop("model.embed_tokens.weight"), [trunk(head=True)], np.array([[4, 5, 6]])
    wanted = trainctl.Module(layers, (3,)).forward(x).copy()
    for stored in ({"lm_head.weight": table}, {"lm_head.weight": table, "model.embed_tokens.weight": table}):
        save_file(tensors | stored, "model/model.safetensors")
        np.testing.assert_equal(trainctl.Module(layers, (3,)).forward(x), wanted)
    save_file(load_file("model/model.safetensors") | {"lm_head.weight": -table}, "model/model.safetensors")
    with pytest.raises(trainctl.TrainctlError, match=r"tie_word_embeddings.*lm_head.weight"):
        trainctl.Module(layers, (3,))
