"""Tiny published models, made on the spot: random weights under their family's names, and a real tokenizer."""

import json
from pathlib import Path

import numpy as np
from safetensors.numpy import save_file
from tokenizers import Tokenizer, decoders, models, normalizers, pre_tokenizers, processors

import trainctl
from trainctl.core.shapes import Shape
from trainctl.nn.network import Network
from trainctl.pretrained.layer import Pretrained

WORD_PIECES = "[PAD] [UNK] [CLS] [SEP] the film was so very great aw ##ful play ##ing ##s . _".split()  # noqa: SIM905
END = 256
_SIZES = {"hidden_size": 8, "num_hidden_layers": 2, "num_attention_heads": 2, "intermediate_size": 11}
_TEXT = _SIZES | {"vocab_size": 20, "max_position_embeddings": 12}
_WRITER = {"vocab_size": 261, "bos_token_id": END, "eos_token_id": END}
_LLAMA = _SIZES | _WRITER | {"num_key_value_heads": 1, "head_dim": 6, "rope_theta": 30}
_SCALING = {"rope_type": "llama3", "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0}
_SCALING |= {"original_max_position_embeddings": 40}  # so that one pair is kept, one is slowed, and one is between
CONFIGS = {
    "bert": _TEXT | {"architectures": ["BertForSequenceClassification"]},
    "distilbert": {"architectures": ["DistilBertForTokenClassification"], "vocab_size": 20}
    | {"dim": 8, "n_layers": 2, "n_heads": 2, "hidden_dim": 11, "max_position_embeddings": 12},
    "xlm-roberta": _TEXT | {"architectures": ["XLMRobertaForMaskedLM"]},
    "gpt2": _WRITER | {"architectures": ["GPT2LMHeadModel"], "n_embd": 8, "n_layer": 1, "n_head": 2, "n_positions": 40},
    "llama": _SIZES | _WRITER | {"architectures": ["LlamaForCausalLM"], "num_key_value_heads": 1, "rope_theta": 30},
    "llama3": _LLAMA | {"model_type": "llama", "architectures": ["LlamaForCausalLM"], "rope_scaling": _SCALING},
    "mistral": _LLAMA | {"architectures": ["MistralForCausalLM"], "sliding_window": 3},
    "qwen2": _LLAMA
    | {"architectures": ["Qwen2ForCausalLM"], "use_sliding_window": True, "sliding_window": 2, "max_window_layers": 1},
    "qwen3": _LLAMA | {"architectures": ["Qwen3ForCausalLM"], "sliding_window": 2, "attention_bias": True},
    "gemma3_text": _LLAMA
    | {"architectures": ["Gemma3ForCausalLM"], "sliding_window": 3, "sliding_window_pattern": 2}
    | {"rope_local_base_freq": 5, "query_pre_attn_scalar": 3, "rope_scaling": {"rope_type": "linear", "factor": 3.0}},
    "modernbert": _TEXT
    | {"architectures": ["ModernBertForSequenceClassification"], "local_attention": 3, "pad_token_id": 0}
    | {"global_rope_theta": 30, "local_rope_theta": 5, "classifier_pooling": "mean"},
    "mpnet": _TEXT | {"architectures": ["MPNetForSequenceClassification"]},
    "dinov2": _SIZES | {"architectures": ["Dinov2ForImageClassification"], "image_size": 20, "patch_size": 4},
    "resnet": {
        "architectures": ["ResNetForImageClassification"],
        "embedding_size": 4,
        "hidden_sizes": [4, 8],
        "depths": [1, 2],
    },
    "vit": _SIZES | {"architectures": ["ViTForImageClassification"], "image_size": 16, "patch_size": 8},
}
MEAN, STD = [0.4, 0.5, 0.6], [0.2, 0.25, 0.5]
PREPROCESSORS = {
    "resnet": {"size": 16, "crop_pct": 0.8, "resample": 3, "image_mean": MEAN, "image_std": STD},
    "vit": {"size": {"height": 16, "width": 16}, "image_mean": MEAN, "image_std": STD},
    "dinov2": {"image_processor_type": "BitImageProcessor", "size": {"shortest_edge": 20}, "crop_size": 16},
}
WRITERS = [family for family, config in CONFIGS.items() if config.get("eos_token_id") == END]


def word_tokenizer():
    """With padding and truncation of its own, which must be ignored."""
    tokenizer = Tokenizer(models.WordPiece({piece: at for at, piece in enumerate(WORD_PIECES)}, unk_token="[UNK]"))
    tokenizer.normalizer, tokenizer.pre_tokenizer = normalizers.BertNormalizer(), pre_tokenizers.BertPreTokenizer()
    tokenizer.post_processor = processors.BertProcessing(("[SEP]", 3), ("[CLS]", 2))
    tokenizer.decoder = decoders.WordPiece()
    tokenizer.enable_padding(length=9)
    tokenizer.enable_truncation(4)
    return tokenizer


def byte_tokenizer():
    pieces = [*sorted(pre_tokenizers.ByteLevel.alphabet()), "<end>", "Ġt", "ĊĊ"]
    tokenizer = Tokenizer(models.BPE({piece: at for at, piece in enumerate(pieces)}, [("Ġ", "t"), ("Ċ", "Ċ")]))
    tokenizer.pre_tokenizer, tokenizer.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    tokenizer.post_processor = processors.TemplateProcessing(single="<end> $A", special_tokens=[("<end>", END)])
    return tokenizer


def input_shape(family):
    return Shape("image", (3, 16, 16)) if family in PREPROCESSORS else Shape("tokens", (5,), ragged=True)


def publish(family, folder="model", **changes):
    """Returns the tensors that it saved."""
    folder, config = Path(folder), {"model_type": family} | CONFIGS[family] | changes
    folder.mkdir(parents=True)
    (folder / "config.json").write_text(json.dumps(config))
    if family in PREPROCESSORS:
        (folder / "preprocessor_config.json").write_text(json.dumps(PREPROCESSORS[family]))
    else:
        (byte_tokenizer() if family in WRITERS else word_tokenizer()).save(str(folder / "tokenizer.json"))
    layer = Pretrained(name="it", model=str(folder.resolve()), head=True)
    renaming, tensors = layer.family.renaming(head=True, prefixed=True), {}
    for ours, spec in Network([layer], {"data": input_shape(family)}).tensors.items():
        for name, shape in renaming.source(ours.removeprefix("it.")).their_shapes(spec.shape).items():
            random, spread = np.random.default_rng(list(name.encode())), 0.1 if len(shape) == 1 else 0.3
            tensors[name] = (random.normal(0, spread, shape) + (spec.initial == "ones")).astype(np.float32)
    save_file(tensors, folder / "model.safetensors")
    return tensors


def trunk(model="model", **settings):
    return {"type": "pretrained", "name": "trunk", "model": model, **settings}


def config_for(data, *layers, **sections):
    """By default a classifier."""
    return {
        "data": data,
        "network": list(layers) or [trunk(), "global_avg_pool", {"type": "dense", "name": "out", "units": "auto"}],
        "loss": "softmax_cross_entropy",
        "optimizer": {"type": "adam", "learning_rate": 0.02},
        "train": {"epochs": 1, "batch_size": 8, "threads": 1},
    } | sections


def train(data, *layers, out="run", overrides=(), **sections):
    return trainctl.train(config_for(data, *layers, **sections), out, overrides)


def labelled_lines(count=48):
    fillers = ["the film was", "so", "very very", "playing so"]
    lines = [
        f"{'good' if at % 2 else 'bad'} {fillers[at // 2 % 4]} {'Great' if at % 2 else 'awful'}" for at in range(count)
    ]
    Path("lines.txt").write_text("\n".join(lines))
    return {"source": "lines", "train": "lines.txt"}


def arrays(family):
    random = np.random.default_rng(1)
    x = random.normal(size=(6, 3, 16, 16)) if family in PREPROCESSORS else random.integers(4, 17, (6, 5))
    np.savez("data.npz", x=x, y=np.arange(6) % 2)
    return {"source": "npz", "train": "data.npz"}
