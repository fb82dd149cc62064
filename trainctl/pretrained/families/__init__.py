"""The families that are implemented, and reading a config.json as one of them."""

import msgspec

from trainctl.core.errors import ConfigError
from trainctl.pretrained.families.architecture import Architecture
from trainctl.pretrained.families.bert import Bert, DistilBert, MpNet, Roberta, XlmRoberta
from trainctl.pretrained.families.gpt2 import Gpt2
from trainctl.pretrained.families.llama import Gemma3, Llama, Mistral, Qwen2, Qwen3
from trainctl.pretrained.families.modernbert import ModernBert
from trainctl.pretrained.families.resnet import ResNet
from trainctl.pretrained.families.vit import Dinov2, Vit
from trainctl.pretrained.fields import Allowed, Fields, check_fields, names, shown
from trainctl.pretrained.generation import GENERATION_FIELDS
from trainctl.pretrained.hub import CONFIG

_ENCODERS = Bert, DistilBert, Roberta, XlmRoberta, MpNet, ModernBert
_DECODERS = Gpt2, Llama, Mistral, Qwen2, Qwen3, Gemma3
FAMILIES: dict[str, type[Architecture]] = {
    str(family.__struct_config__.tag): family for family in (*_ENCODERS, *_DECODERS, ResNet, Vit, Dinov2)
}
_ALLOWED: Allowed = {"pruned_heads": ({},), "add_cross_attention": (False,), "is_encoder_decoder": (False,)}
# Read elsewhere (labels, generation, the tokenizer), settled by the run (the loss, precision), or only about speed,
# fresh weights, what the library's call returns and where the model came from.
_HARMLESS = GENERATION_FIELDS | names("""
    model_type id2label label2id _num_labels problem_type function_to_apply tokenizer_class sep_token_id cls_token_id
    mask_token_id unk_token_id eos_token_ids do_lower_case dtype torch_dtype use_bfloat16 initializer_range
    gradient_checkpointing chunk_size_feed_forward attn_implementation _attn_implementation
    _attn_implementation_autoset _attn_implementation_internal _flash_attn_2_enabled torchscript tf_legacy_loss
    return_dict output_past tie_word_embeddings tie_encoder_decoder finetuning_task task_specific_params prefix
    _commit_hash transformers.js_config unsloth_version unsloth_fixed sentence_transformers
    sbert_ce_default_activation_function
""")


def read_architecture(config: Fields, model: str) -> Architecture:
    """From a model's config.json, all of whose fields must be accounted for."""
    family = _family(config, model)
    config = family.tidied(family.with_aliases(config))
    known = {*family.__struct_fields__, *family.harmless, *_HARMLESS} - {"sentence"}
    check_fields(config, known, {**_ALLOWED, **family.implemented}, model, CONFIG)
    return _converted(config, family, model)


def stored_architecture(config: Fields, model: str) -> Architecture:
    """From what a run stored, which is run as it was trained."""
    family = _family(config, model)
    config = family.tidied(config)
    own = {name: config[name] for name in family.__struct_fields__ if name in config}
    check_fields(own, own, family.implemented, model, CONFIG)
    return _converted(config, family, model)


def _family(config: Fields, model: str) -> type[Architecture]:
    if (family := FAMILIES.get(str(name := config.get("model_type")))) is None:
        found = f"has the model_type {shown(name)}" if name else f"has no model_type in its {CONFIG}"
        raise ConfigError(f"{model} {found}. The supported types are {', '.join(FAMILIES)}.", ("model",))
    return family


def _converted(config: Fields, family: type[Architecture], model: str) -> Architecture:
    if isinstance(labels := config.get("id2label"), dict) and labels:
        config = config | {"num_labels": len(labels)}
    try:
        return msgspec.convert(config, family)
    except msgspec.ValidationError as problem:
        raise ConfigError(f"{model} has a {CONFIG} that describes no usable model: {problem}.", ("model",)) from None
