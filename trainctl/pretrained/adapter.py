"""LoRA adapters as PEFT saves them, which are added into a published model's matrices as those are read."""

import math
import re
from collections.abc import Collection, Mapping
from pathlib import Path

import msgspec
import numpy as np

from trainctl.backend.tensor import Tensor
from trainctl.core.arrays import Array
from trainctl.core.errors import ConfigError, DataError
from trainctl.core.settings.base import Count
from trainctl.core.wording import listed
from trainctl.nn.renaming import Source
from trainctl.pretrained.fields import Allowed, names, read_fields
from trainctl.pretrained.hub import ADAPTER_CONFIG, ADAPTER_WEIGHTS, Repository, json_object
from trainctl.pretrained.weights import PublishedWeights, tensors_in

_PREFIX = "base_model.model."
_ALLOWED: Allowed = {
    "peft_type": ("LORA",),
    "init_lora_weights": (True, False, "gaussian", "eva", "orthogonal"),  # the others change the model's own matrices
    **dict.fromkeys(("use_dora", "use_qalora", "use_bdlora", "lora_bias"), (False,)),
    "bias": ("none",),
    "target_parameters": ([],),
}
# For training; or they say which tensors were saved, which the file shows too.
_HARMLESS = names("""
    task_type auto_mapping peft_version base_model_name_or_path revision inference_mode target_modules exclude_modules
    lora_dropout fan_in_fan_out modules_to_save layers_to_transform layers_pattern megatron_config megatron_core
    loftq_config eva_config qalora_group_size ensure_weight_tying runtime_config
""")


class AdapterConfig(msgspec.Struct, frozen=True):
    """Each pattern is a regular expression for the end of a module's name."""

    r: Count = 8
    lora_alpha: float = 8
    use_rslora: bool = False
    rank_pattern: dict[str, Count] = {}
    alpha_pattern: dict[str, float] = {}

    def rank_and_factor(self, module: str) -> tuple[int, float]:
        def own(patterns: Mapping[str, float], usual: float) -> float:
            return next((to for end, to in patterns.items() if re.fullmatch(rf"(.*\.)?({end})", module)), usual)

        rank = int(own(self.rank_pattern, self.r))
        return rank, own(self.alpha_pattern, self.lora_alpha) / (math.sqrt(rank) if self.use_rslora else rank)


def tensor_names(module: str) -> tuple[str, str]:
    """The names of A (rank, inputs) and B (outputs, rank)."""
    return f"{_PREFIX}{module}.lora_A.weight", f"{_PREFIX}{module}.lora_B.weight"


class AdaptedWeights:
    """Making one reads the adapters, and holds them against the model's matrices."""

    def __init__(self, published: PublishedWeights, folder: str, ignored: Collection[str]) -> None:
        self._published, self._folder = published, folder
        if absent := [name for name in (ADAPTER_CONFIG, ADAPTER_WEIGHTS) if not Path(folder, name).is_file()]:
            raise ConfigError(f"{folder} has no {absent[0]}. Name a folder that PEFT saved.", ("adapter",))
        fields = json_object(Repository(folder, Path(folder)).text(ADAPTER_CONFIG), f"{folder}: {ADAPTER_CONFIG}")
        fields = {name: value for name, value in fields.items() if name not in ignored}
        config = read_fields(fields, AdapterConfig, _HARMLESS, _ALLOWED, folder, ADAPTER_CONFIG)
        tensors, prefix = tensors_in(Path(folder, ADAPTER_WEIGHTS)), f"{published.family.base_prefix}."
        self._changes = dict[str, tuple[Array, Array]]()  # by the model's name for a matrix: two that multiply to it
        for ours, source in published.sources.items():
            spec = published.specs[ours]
            for name, shape in source.their_shapes(spec.shape).items() if spec.adaptable else ():
                bare = name.removeprefix(prefix).removesuffix(".weight")  # saved with a head or without
                for module in (own for own in (bare, prefix + bare) if tensors.keys() >= set(tensor_names(own))):
                    a, b = map(tensors.pop, tensor_names(module))
                    self._changes[name] = self._checked(module, a, b, shape, source, config)
        if tensors or not self._changes:
            found = f"{listed(tensors, 3)}, which adapt no matrix of this model" if tensors else "no tensors"
            raise ConfigError(
                f"{folder} has {found}. Name the model that it was trained from; or, if it has more than LoRA "
                "adapters on dense and attention layers, merge it in PEFT with merge_and_unload().",
                ("adapter",),
            )
        self.names, sources = published.names, published.sources
        self.in_bfloat16: Collection[str] = {
            ours for ours in published.in_bfloat16 if self._changes.keys().isdisjoint(sources[ours].parts)
        }

    def _checked(
        self, module: str, a: Array, b: Array, shape: tuple[int, ...], source: Source, config: AdapterConfig
    ) -> tuple[Array, Array]:
        try:
            rank, factor = config.rank_and_factor(module)
        except re.error as problem:
            raise DataError(f"{self._folder}: {ADAPTER_CONFIG} has a damaged pattern: {problem}.") from None
        outputs, inputs = shape[::-1] if source.transposed else shape
        if (a.shape, b.shape) != (wanted := ((rank, inputs), (outputs, rank))):
            raise ConfigError(
                f"{self._folder}: the adapter of {module} has the shapes {(a.shape, b.shape)}, but this model needs "
                f"{wanted}. Name the model that it was trained from.",
                ("adapter",),
            )
        if not (np.isfinite(a).all() and np.isfinite(b).all() and math.isfinite(factor)):
            raise DataError(f"{self._folder} is damaged: the adapter of {module} contains NaN or infinity.")
        return (a.T, factor * b.T) if source.transposed else (factor * b, a)

    def load(self, tensors: Mapping[str, Tensor]) -> None:
        self._published.load(tensors, self._changes)
