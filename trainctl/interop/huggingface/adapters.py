"""A run's LoRA adapters alone, as the files that PEFT loads onto the published model."""

import json
import re
from collections.abc import Sequence
from pathlib import Path

import numpy as np
from msgspec.structs import replace

from trainctl.core.arrays import Array
from trainctl.core.errors import UsageError
from trainctl.core.wording import listed
from trainctl.interop.huggingface.export import Export, chosen_layer, export_model
from trainctl.nn.layers.tensors import ADAPTER_SUFFIXES
from trainctl.nn.lora import Lora
from trainctl.nn.renaming import Source
from trainctl.pretrained.adapter import tensor_names
from trainctl.pretrained.hub import ADAPTER_CONFIG, ADAPTER_WEIGHTS, CONFIG
from trainctl.pretrained.layer import Pretrained
from trainctl.pretrained.weights import PublishedWeights
from trainctl.store.model_file import StoredModel

_INSTEAD = "Use --format transformers, which merges the adapters into the whole model."


def export_adapters(stored: StoredModel, only: str | None, sources: Sequence[Path]) -> Export:
    """Only if they and the published model give what the run does, or its layer `only`. `sources` are the run's."""
    whole = export_model(stored, only)  # which refuses a run that has no form in `transformers`
    stored, only = stored.member_with(only)
    name, layer = chosen_layer(stored, only)
    if not (adapters := {key: own for key, own in stored.network.adapters.items() if key.startswith(f"{name}.")}):
        raise UsageError(f"{name} has no LoRA adapters. Train with a `lora` rule, or use --format transformers.")
    family, is_base = layer.family, whole.task_class == layer.family.base_class
    if not is_base and not (layer.head and family.head_kind == "language model"):
        raise UsageError(f"{stored.path} predicts with a head, which adapters cannot carry. {_INSTEAD}")
    if layer.revision is None:  # a folder, of which a model file has only the name
        layer = replace(layer, model=Path(layer.model).name)
    _check_unchanged(stored, name, layer, sources)
    renaming = family.renaming(layer.head, prefixed=not is_base)
    tensors, modules, is_transposed = dict[str, Array](), dict[str, Lora](), False
    for ours, lora in adapters.items():
        source, (a, b) = (
            renaming.source(ours.removeprefix(f"{name}.")),
            (stored.tensors[ours + s] for s in ADAPTER_SUFFIXES),
        )
        if any("/" in part for part in source.parts):
            raise UsageError(f"PEFT has no place for the adapter of {ours}. {_INSTEAD}")
        is_transposed |= source.transposed
        for theirs, rows in Source(source.names, source.heights).written(b):  # query, key and value each get all of A
            modules[module := theirs.removesuffix(".weight")] = lora
            tensors |= zip(tensor_names(module), (a, np.ascontiguousarray(rows)), strict=True)
    usual = next(iter(modules.values()))
    others = {re.escape(module): lora for module, lora in modules.items() if lora != usual}
    config = {
        "peft_type": "LORA",
        "task_type": "CAUSAL_LM" if whole.task_class.endswith(("CausalLM", "LMHeadModel")) else None,
        "base_model_name_or_path": layer.model,
        "revision": layer.revision,
        "r": usual.rank,
        "lora_alpha": usual.factor * usual.rank,
        "rank_pattern": {module: lora.rank for module, lora in others.items()},
        "alpha_pattern": {module: lora.factor * lora.rank for module, lora in others.items()},
        "fan_in_fan_out": is_transposed,
        "target_modules": list(modules),
    }
    texts = {ADAPTER_CONFIG: json.dumps(config, indent=2) + "\n"}
    return Export(whole.task_class, whole.left_out, texts, {ADAPTER_WEIGHTS: tensors})


def _check_unchanged(stored: StoredModel, name: str, layer: Pretrained, sources: Sequence[Path]) -> None:
    """Rules, `init_from` and `adapter` can all change the model's own tensors, so they are compared with its file."""
    model = layer.model
    if layer.revision is None:
        folders = (path.parent for path in sources if path.parent.name == model and path.with_name(CONFIG).is_file())
        if not (model := str(next(folders, ""))):
            raise UsageError(
                f"The adapters are for the folder {layer.model}, which is needed to check that training changed "
                f"nothing else. Give its place in the config.yaml beside {stored.path}, or use --format transformers."
            )
    published = PublishedWeights(model, layer.revision, layer.family, layer.head, name, stored.network.tensors)
    if changed := published.differing(stored.tensors):
        raise UsageError(
            f"Besides its adapters, the run differs from {layer.model} in {listed(changed, 3)}, so they would not "
            f"give its results. {_INSTEAD}"
        )
