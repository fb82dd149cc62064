"""The sentence-transformers files: how a model turns its steps into one vector for a text."""

import re
from collections.abc import Callable, Sequence
from typing import Annotated, Any, Literal

import msgspec

from trainctl.core.settings.base import Count
from trainctl.ir.functions import Function
from trainctl.nn.layers.base import Layer
from trainctl.nn.layers.combine import Concat
from trainctl.nn.layers.dense import Dense
from trainctl.nn.layers.l2_normalize import L2Normalize
from trainctl.nn.layers.pooling import FirstStep, GlobalAvgPool, GlobalMaxPool, LastStep
from trainctl.pretrained.fields import Allowed, Fields, check_fields, names, read_fields, refuse, shown, unusable
from trainctl.pretrained.hub import CONFIG, MODULE_FOLDER, MODULES, SENTENCE_CONFIG, SENTENCE_MODEL

Mode = Literal["cls", "max", "mean", "lasttoken"]
POOLINGS: dict[Mode, type[Layer]] = {
    "cls": FirstStep, "max": GlobalMaxPool, "mean": GlobalAvgPool, "lasttoken": LastStep,
}  # fmt: skip
MODE_FLAGS: dict[str, Mode] = {
    "pooling_mode_cls_token": "cls", "pooling_mode_max_tokens": "max", "pooling_mode_mean_tokens": "mean",
    "pooling_mode_lasttoken": "lasttoken",
}  # fmt: skip
_ACTIVATIONS: dict[str, Function | None] = {
    "torch.nn.modules.linear.Identity": None, "torch.nn.modules.activation.Tanh": "tanh",
    "torch.nn.modules.activation.ReLU": "relu", "torch.nn.modules.activation.GELU": "gelu",
    "torch.nn.modules.activation.SiLU": "silu", "torch.nn.modules.activation.Sigmoid": "sigmoid",
}  # fmt: skip
_ON_THE_VECTOR: Allowed = dict.fromkeys(("module_input_name", "module_output_name"), ("sentence_embedding",))
_NORM_FLOOR = 1e-24  # of the squared length, as in PyTorch


class Projection(msgspec.Struct, frozen=True):
    """A Dense module."""

    out_features: Count
    bias: bool = True
    activation_function: str = "torch.nn.modules.activation.Tanh"
    folder: Annotated[str, msgspec.Meta(pattern=f"^{MODULE_FOLDER}$")] = "0_Dense"

    def __post_init__(self) -> None:
        if self.activation_function not in _ACTIVATIONS:
            raise ValueError(f"the activation_function {shown(self.activation_function)} is not implemented")


class SentenceHead(msgspec.Struct, frozen=True):
    modes: Annotated[tuple[Mode, ...], msgspec.Meta(min_length=1)]  # their vectors are joined
    steps: tuple[Projection | None, ...] = ()  # None scales the vector to length 1

    @property
    def folders(self) -> list[str]:
        """Those that hold weights."""
        return [step.folder for step in self.steps if step]

    @property
    def gives_unit_vectors(self) -> bool:
        return self.steps[-1:] == (None,)

    @property
    def layer_types(self) -> list[str]:
        """The types of layers that do the same with no settings or weights. Empty if there are none such."""
        if self.folders or len(self.modes) > 1:
            return []
        return [POOLINGS[self.modes[0]]().type_name, *["l2_normalize"] * len(self.steps)]

    def layers(self, source: str) -> Sequence[Layer]:
        layers = [POOLINGS[mode](name=f"head.{mode}", inputs=(source,)) for mode in self.modes]
        if len(layers) > 1:
            layers.append(Concat(name="head.joined", inputs=tuple(str(layer.name) for layer in layers)))
        for number, step in enumerate(self.steps):
            name = f"head.{number}"
            if step is None:
                layers.append(L2Normalize(name=name, epsilon=_NORM_FLOOR))
            else:
                activation = _ACTIVATIONS[step.activation_function]
                layers.append(Dense(name=name, units=step.out_features, use_bias=step.bias, activation=activation))
        return layers

    def tensor_names(self) -> dict[str, str]:
        return {f"head.{number}.": f"{step.folder}/linear." for number, step in enumerate(self.steps) if step}


class SentenceInput(msgspec.Struct, frozen=True):
    max_seq_length: Count | None = None
    do_lower_case: bool = False


class _Module(msgspec.Struct, forbid_unknown_fields=True):
    type: str
    path: str = ""
    idx: int = 0
    name: str = ""
    kwargs: tuple[str, ...] = ()

    @property
    def kind(self) -> str:
        return self.type.rpartition(".")[2] if self.type.startswith("sentence_transformers.") else self.type


def read_sentence_input(fields_of: Callable[[str], Fields], model: str) -> SentenceInput:
    about = fields_of(SENTENCE_MODEL)
    prompts, default = about.get("prompts"), about.get("default_prompt_name")
    if isinstance(prompts, dict) and prompts.get(str(default)):
        reason = f", so {shown(prompts[str(default)])} must start each text. That is not implemented: add it yourself"
        refuse(model, SENTENCE_MODEL, "default_prompt_name", default, reason)
    # The other prompts apply only on request, and the two functions only to what the model has given.
    harmless = names("__version__ model_type prompts default_prompt_name similarity_fn_name activation_fn")
    check_fields(about, harmless, {}, model, SENTENCE_MODEL)
    allowed: Allowed = {
        "transformer_task": ("feature-extraction", "sequence-classification"),
        **dict.fromkeys(("model_args", "tokenizer_args", "config_args", "processing_kwargs"), ({},)),
    }
    harmless = names("modality_config module_output_name unpad_inputs")
    return read_fields(fields_of(SENTENCE_CONFIG), SentenceInput, harmless, allowed, model, SENTENCE_CONFIG)


def read_sentence_head(listing: str, fields_of: Callable[[str], Fields], model: str) -> SentenceHead | None:
    """From modules.json. None if it lists only the transformer."""
    try:
        modules = msgspec.json.decode(listing, type=list[_Module])
    except (msgspec.DecodeError, RecursionError) as problem:
        raise unusable(model, MODULES, problem) from None
    for number, module in enumerate(modules):
        kinds = (("Transformer",), ("Pooling",), ("Dense", "Normalize"))[min(number, 2)]
        if module.kind not in kinds or not re.fullmatch(MODULE_FOLDER if number else "", module.path):
            found = f"{shown(module.type)} in the folder {shown(module.path)}"
            raise unusable(model, MODULES, f"{found} is not implemented as module {number}")
    if len(modules) < 2:
        return None
    pooling, *rest = [(module, f"{module.path}/{CONFIG}") for module in modules[1:]]
    steps = tuple(_step(module, fields_of(file), model, file) for module, file in rest)
    return SentenceHead(_modes(fields_of(pooling[1]), model, pooling[1]), steps)


def _modes(fields: Fields, model: str, file: str) -> tuple[Mode, ...]:
    if not fields:
        raise unusable(model, MODULES, f"{file} is missing")
    allowed = dict.fromkeys(("pooling_mode_mean_sqrt_len_tokens", "pooling_mode_weightedmean_tokens"), (False,))
    known = {*MODE_FLAGS, *names("pooling_mode word_embedding_dimension embedding_dimension include_prompt")}
    check_fields(fields, known, allowed, model, file)
    given = fields.get("pooling_mode") or [mode for flag, mode in MODE_FLAGS.items() if fields.get(flag)] or "mean"
    modes: list[Any] = given if isinstance(given, list) else [given]
    for mode in modes:
        check_fields({"pooling_mode": mode or ""}, (), {"pooling_mode": tuple(POOLINGS)}, model, file)
    return tuple(modes)


def _step(module: _Module, fields: Fields, model: str, file: str) -> Projection | None:
    if module.kind == "Normalize":
        check_fields(fields, (), _ON_THE_VECTOR, model, file)
        return None
    allowed = {**_ON_THE_VECTOR, "use_residual": (False,)}
    return read_fields(fields | {"folder": module.path}, Projection, ("in_features",), allowed, model, file)
