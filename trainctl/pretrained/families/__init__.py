"""The families that are implemented, and reading a config.json as one of them."""

import json

import msgspec

from trainctl.core.errors import ConfigError
from trainctl.pretrained.families.architecture import Architecture
from trainctl.pretrained.families.bert import Bert, DistilBert, Roberta, XlmRoberta
from trainctl.pretrained.families.gpt2 import Gpt2
from trainctl.pretrained.families.llama import Llama
from trainctl.pretrained.families.resnet import ResNet
from trainctl.pretrained.families.vit import Vit
from trainctl.pretrained.hub import CONFIG, json_object

FAMILIES: dict[str, type[Architecture]] = {
    str(family.__struct_config__.tag): family
    for family in (Bert, DistilBert, Roberta, XlmRoberta, Gpt2, Llama, ResNet, Vit)
}
_IN_EVERY_FAMILY: dict[str, tuple[object, ...]] = {
    "quantization_config": (None,),
    "pruned_heads": ({},),
    "add_cross_attention": (False,),
}


def read_architecture(config_text: str, model: str) -> Architecture:
    config = json_object(config_text, f"{model}: {CONFIG}")
    if (family := FAMILIES.get(str(name := config.get("model_type")))) is None:
        found = f"has the model_type {_shown(name)}" if name else f"has no model_type in its {CONFIG}"
        raise ConfigError(f"{model} {found}. The supported types are {', '.join(FAMILIES)}.", ("model",))
    if isinstance(labels := config.get("id2label"), dict) and labels:
        config["num_labels"] = len(labels)
    config = family.tidied(config)
    for option, values in {**_IN_EVERY_FAMILY, **family.implemented}.items():
        if config.get(option) is not None and config[option] not in values:
            raise ConfigError(
                f"{model} has {option}: {_shown(config[option])} in its {CONFIG}, which is not implemented for "
                f"{name}; only {', '.join(map(_shown, values))}. Choose another model.",
                ("model",),
            )
    try:
        return msgspec.convert(config, family)
    except msgspec.ValidationError as problem:
        raise ConfigError(f"{model} has a {CONFIG} that describes no usable model: {problem}.", ("model",)) from None


def _shown(value: object) -> str:
    return json.dumps(value)[:80]
