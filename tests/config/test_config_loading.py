import os
from pathlib import Path

import pytest
import yaml

from trainctl.config import dump_config, load_config
from trainctl.core.errors import ConfigError
from trainctl.training.optimizers import SGD, Adam

BASE = """\
data: {source: npz, train: data.npz}
network:
  - {type: dense, name: fc1, units: 8}
  - flatten
  - {type: dense, units: 2}
loss: huber
optimizer:
  type: sgd
  learning_rate: 1e-3
  momentum: 0.9
train:
  epochs: 2
"""


def write(text, name="config.yaml"):
    Path(name).parent.mkdir(exist_ok=True)
    Path(name).write_bytes(text if isinstance(text, bytes) else text.encode())
    return name


def load(text=BASE, *overrides):
    return load_config(write(text), overrides).config


def refusal(text, *overrides):
    with pytest.raises(ConfigError) as caught:
        load(text, *overrides)
    return str(caught.value)


def test_defaults_and_shorthand():
    config = load()
    assert config.optimizer == SGD(learning_rate=0.001, momentum=0.9)
    assert (config.seed, config.train.batch_size, config.train.default_grad_req) == (0, 32, "write")
    assert [layer.type_name for layer in config.network] == ["dense", "flatten", "dense"]


def test_a_mapping_gives_what_its_file_gives():
    text = BASE + "params: [{match: fc1.*, grad_req: null}]"
    assert load_config(yaml.safe_load(text)).config == load(text)
    assert load(text).params[0].grad_req == "null"


@pytest.mark.parametrize(
    ("old", "new", "start", "advice"),
    [
        ("learning_rate", "lr", "9: optimizer.lr: unknown key", "'learning_rate'"),
        ("momentum", "weight_decay", "10: optimizer.weight_decay", "'wd'"),
        ("momentum", "max_grad_norm", "10: optimizer.max_grad_norm", "'clip_global_norm'"),
        ("epochs", "max_grad_norm", "12: train.max_grad_norm", "'optimizer.clip_global_norm'"),
        ("epochs", "epohcs", "12: train.epohcs", "'epochs'"),
        ("  epochs", "epochs", "12: epochs", "'train.epochs'"),
        ("epochs", "seed", "12: train.seed", "top level"),
        ("epochs: 2", "grad_req:", "12: train.grad_req: has no value", "write, add or null"),
        ("epochs: 2", "epochs: 2\n  epochs: 3", "13: the key 'epochs' is repeated", "config.yaml:12"),
        ("epochs: 2", "accumulation_steps: 2\n  grad_req: write", "13: train.grad_req", "discard"),
        ("  epochs", "\tepochs", "12: not valid YAML", "spaces"),
        ("data: {", "```yaml\ndata: {", "1: not valid YAML", "fences"),
        ("units: 8", "out_features: 8", "3: network.fc1.out_features", "'units'"),
        ("units: 8", "units: 8, in_features: 3", "3: network.fc1.in_features", "inferred"),
        ("units: 8", "units:8", "3: network.fc1", "space after the colon"),
        ("units: 8", "units: 1,024", "3: network.fc1.024", "comma"),
        ("units: 8}", "units: 8", "3: not valid YAML", "closing bracket"),
        (", units: 2", "", "5: network.dense2", "needs the key units"),
        ("units: 2", "units: 2, inputs: [later]}\n  - {type: flatten, name: later", "5: network.dense2", "later"),
        ("flatten", "Linear", "4: network.linear1.type", "'dense'"),
        ("flatten", "ReLU", "4: network", "function: relu"),
        ("huber", "CrossEntropyLoss", "6: loss.type", "'softmax_cross_entropy'"),
        ("huber", "huber\nmetrics: [accuracy]", "7: metrics.0", "cannot be used with"),
        ("huber", "huber\nparams: [{match: fc1}]", "7: params.0.match", "'fc1.*'"),
        ("huber", "huber\nparams: [{match: fc9.*}]", "7: params.0.match", "The layers are fc1"),
        ("huber", "huber\nparams: [{match: *.bias}]", "7: not valid YAML", "quotes"),
        ("huber", "!!python/object/apply:os.getcwd []", "6: the tag", "only data"),
        ("huber", "huber\n---", "7: a second YAML document", "Remove"),
        ("data.npz", '"C:\\Users\\me.npz"', "1: not valid YAML", "single quotes"),
        ("loss: huber\n", "", " the config needs the key loss", ""),
    ],
)
def test_an_error_gives_file_line_key_and_fix(old, new, start, advice):
    message = refusal(BASE.replace(old, new))
    assert message.startswith(f"config.yaml:{start}")
    assert advice in message


def test_float16_is_unsupported_and_not_treated_as_a_typo():
    message = refusal(BASE, "train.precision=float16")
    assert "must be float32 or bfloat16" in message and "float16 is not supported" in message
    assert "Did you mean" not in message
    assert "Did you mean 'bfloat16'?" in refusal(BASE, "train.precision=bflaot16")


def test_write_is_allowed_under_accumulation_where_a_rule_undoes_it():
    config = load(BASE + '  accumulation_steps: 2\n  grad_req: write\nparams: [{match: "*", grad_req: add}]')
    assert config.params[0].grad_req == "add"


def test_a_later_stage_gets_the_line_too():
    with pytest.raises(ConfigError, match=r"^config.yaml:5: network.dense2.share: too wide$") as caught:  # noqa: SIM117
        with load_config(write(BASE)).locating():
            raise ConfigError("too wide", ("network", 2, "share"))
    assert caught.value.key == ("network", 2, "share")


@pytest.mark.parametrize(
    "content",
    [
        BASE.replace("\n", "\r\n").encode("utf-8-sig"),
        BASE.replace("\n", "\r").encode(),
        BASE.encode("utf-16"),
        BASE.encode("utf-16-be"),
        ("# café\n" + BASE).encode("cp1252"),
        BASE.replace(" ", "\xa0").encode(),
        f"---\n{BASE}\t\n...\n".encode(),
        BASE.replace("sgd", "SGD").encode(),
        BASE.replace("  type: sgd", "  <<: {type: sgd, momentum: 0.1}").encode(),
    ],
    ids=["windows", "mac", "utf-16", "no-mark", "cp1252", "no-break-spaces", "markers", "case", "merge-key"],
)
def test_files_as_people_save_them(content):
    assert load(content) == load(BASE)


def test_extends_merges_mappings_replaces_lists_and_keeps_each_files_paths():
    write(BASE, "bäse dir/base.yaml")
    child = (
        "extends: bäse dir/base.yaml\nnetwork: [flatten]\nloss: {delta: 2}\noptimizer: {wd: 0.5}\ndata: {test: t.npz}"
    )
    config = load(child)
    assert config.optimizer == SGD(learning_rate=0.001, momentum=0.9, wd=0.5)
    assert (len(config.network), config.loss.delta) == (1, 2)
    assert (config.data.train, config.data.test) == (os.path.realpath("bäse dir/data.npz"), os.path.realpath("t.npz"))


def test_an_error_in_a_base_names_the_base():
    write(BASE.replace("0.9", "9"), "base.yaml")
    assert refusal("extends: base.yaml\noptimizer: {wd: 1}").startswith("base.yaml:10: optimizer.momentum: must be")
    assert refusal("seed: 1\nextends: gone.yaml").startswith("config.yaml:2: extends: cannot read gone.yaml")


def test_a_change_of_type_drops_the_keys_that_the_new_type_lacks():
    write(BASE, "base.yaml")
    assert load("extends: base.yaml\noptimizer: {type: adam}").optimizer == Adam(learning_rate=0.001)
    assert load(BASE, "optimizer.type=adam").optimizer == Adam(learning_rate=0.001)


def test_set_reaches_every_kind_of_key():
    write(BASE, "sub/config.yaml")
    overrides = [
        "network.fc1.units=256",
        "network.dense2.activation=relu",
        "network[1].name=flat",
        "loss.delta=3",
        "optimizer.lr_scheduler=cosine",
        "optimizer.lr_scheduler.warmup_updates=5",
        "params.0.match=*.bias",
        "params.0.grad_req=null",
        "metrics=[mae, r2]",
        "data.test=a=b #1.npz",
        "train.max_updates=4",
        "train.max_updates=null",
    ]
    config = load_config("sub/config.yaml", overrides).config
    assert (config.network[0].units, config.network[1].name, config.network[2].activation) == (256, "flat", "relu")
    assert (config.loss.delta, config.optimizer.lr_scheduler.warmup_updates, config.train.max_updates) == (3, 5, None)
    assert (config.params[0].match, config.params[0].grad_req, len(config.metrics)) == ("*.bias", "null", 2)
    assert (config.data.train, config.data.test) == (os.path.realpath("sub/data.npz"), os.path.realpath("a=b #1.npz"))


def test_an_anchor_can_be_redefined():
    config = load(BASE.replace("units: 8", "units: &n 8").replace("units: 2", "units: &n 2") + "seed: *n")
    assert config.seed == 2


def test_set_changes_one_use_of_an_alias():
    config = load(BASE.replace("- flatten", "- &d {type: dense, units: 3}\n  - *d"), "network.dense3.units=4")
    assert [layer.units for layer in config.network] == [8, 3, 4, 2]


@pytest.mark.parametrize(
    ("override", "advice"),
    [
        ("train.epochs", "KEY=VALUE"),
        ("train.epochs=many", "a whole number"),
        ("lr=0.1", "'optimizer.learning_rate'"),
        ("network.fc2.units=3", "The names are fc1, flatten1, dense2"),
        ("params.3.lr_mult=1", "from 0 to 0"),
        ("metrics=[mae", "closing bracket"),
        ("train.epochs.x=1", "not a mapping"),
    ],
)
def test_a_bad_override_is_named(override, advice):
    message = refusal(BASE, override)
    assert message.startswith(f"--set {override}: ")
    assert advice in message


def test_a_dump_loads_back_equal_from_another_folder():
    data = "{source: table, train: é.csv, target: no, ignore: ['null', '1e3', ' a ', \"a\\_b: c\"], label_map: {1: on}}"
    text = BASE.replace("{source: npz, train: data.npz}", data) + "params: [{match: '*', grad_req: null, init: he}]"
    config = load(text)
    assert load_config(write(dump_config(config), "elsewhere/config.yaml")).config == config


def alias_bomb():
    return "a0: &a0 [x, x]\n" + "".join(f"a{i}: &a{i} [*a{i - 1}, *a{i - 1}]\n" for i in range(1, 60))


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (alias_bomb(), "aliases expanded"),
        ("a: [&a " + "x" * 1_000_000 + ", *a" * 1000 + "]", "aliases expanded"),
        ("a: &a [*a]", "undefined anchor"),
        ("a: " + "[" * 1_000_000, "nested more than 32"),
        ("#" * 5_000_000, "larger than 4 MiB"),
        ("extends: config.yaml", "cycle"),
        ("seed: " + "9" * 10_000, "a whole number"),
        ("", "is empty"),
        ("- a", "is a mapping"),
        (b"\x93NUMPY\x01\x00", "not a text file"),
    ],
    ids=["aliases", "long-aliases", "recursion", "nesting", "size", "cycle", "digits", "empty", "list", "binary"],
)
def test_limits(text, message):
    assert message in refusal(text)


def test_a_long_chain_of_bases_is_refused():
    for number in range(40):
        write(f"extends: {number + 1}.yaml", f"{number}.yaml")
    assert "more than 32 configs" in refusal("extends: 0.yaml")


def test_the_lines_offered_for_missing_keys_make_a_config():
    Path("config.yaml").write_text("seed: 1")
    with pytest.raises(ConfigError, match="Add, for instance") as caught:
        load_config("config.yaml")
    Path("config.yaml").write_text("\n".join(str(caught.value).split("`")[1::2]))
    assert load_config("config.yaml").config.optimizer.type_name == "adam"
