import pytest
import yaml

from trainctl.config import dump_config, load_config
from trainctl.config.json_schema import config_schema
from trainctl.core.extras import shipped_folder
from trainctl.nn.layers import Layer

jsonschema = pytest.importorskip("jsonschema")
TEMPLATES = sorted(shipped_folder("configs").glob("*.yaml"))
QUICKSTART = yaml.safe_load((shipped_folder("configs") / "quickstart.yaml").read_text())


@pytest.fixture(scope="module")
def validator():
    jsonschema.Draft7Validator.check_schema(config_schema())
    return jsonschema.Draft7Validator(config_schema())


@pytest.mark.parametrize("path", TEMPLATES, ids=lambda path: path.stem)
def test_each_example_and_its_resolved_form_are_valid(validator, path):
    for text in (path.read_text(), dump_config(load_config(path).config)):
        assert list(validator.iter_errors(yaml.safe_load(text))) == []


@pytest.mark.parametrize(
    ("change", "valid"),
    [
        ("optimizer: {type: adam, learning_rate: 1e-3}", True),
        ("params: [{match: '*', grad_req: null}]", True),
        ("metrics: accuracy", True),
        ("kvstore: {contexts: 2, compression: 2bit}", True),
        ("optimizer: {type: adam, momentum: 0.9}", False),
        ("optimizer: {type: adam, learning_rate: -1}", False),
        ("network: [dense]", False),
        ("network: [{type: dense}]", False),
        ("network: [{units: 3}]", False),
        ("network: [{type: linear, units: 3}]", False),
        ("train: {epoch: 3}", False),
    ],
)
def test_it_agrees_with_the_loader(validator, change, valid):
    assert validator.is_valid(QUICKSTART | yaml.safe_load(change)) == valid


def test_only_a_config_that_extends_another_may_be_partial(validator):
    assert validator.is_valid({"extends": "base.yaml", "optimizer": {"wd": 0.1}, "data": {"limit": 9}})
    assert not validator.is_valid({"optimizer": "sgd"})


def test_every_layer_is_enrolled():
    assert config_schema()["definitions"]["Layer"]["else"]["properties"]["type"]["enum"] == list(Layer.by_tag())
