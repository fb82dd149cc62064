"""Tiny models whose files have settings that change the result. make_expected.py stores what their libraries give."""

import json
from pathlib import Path

import numpy as np
from PIL import Image
from safetensors.numpy import save_file
from tiny_models import END, WORD_PIECES, byte_tokenizer, publish
from tokenizers import Tokenizer, models, processors

TEXTS = ["The FILM was gréat.", "so[SEP] playing 茶茶 <new> <end>", "the film was so very " * 9 + "awful"]
PROMPT, NEW_TOKENS = "to the top", 12


def write_files(files):
    for name, content in files.items():
        path = Path("model", name)
        path.parent.mkdir(exist_ok=True)
        path.write_text(content if isinstance(content, str) else json.dumps(content), encoding="utf-8")


def with_files(family, files, **changes):
    def make():
        publish(family, **changes)
        write_files(files)

    return make


def tokenizer_config(family, **fields):
    return with_files(family, {"tokenizer_config.json": fields})


def only_word_pieces():
    publish("bert")
    Path("model/tokenizer.json").unlink()
    write_files({"vocab.txt": "\n".join(WORD_PIECES) + "\n", "added_tokens.json": {"<new>": len(WORD_PIECES)}})


def only_byte_pairs():
    publish("gpt2")
    Tokenizer.from_file("model/tokenizer.json").model.save("model")
    Path("model/tokenizer.json").unlink()
    ends = dict.fromkeys(("bos_token", "eos_token", "unk_token"), "<end>")
    write_files({"tokenizer_config.json": ends | {"add_bos_token": True}})


def sentence_pieces(family="llama", tokenizer_class="LlamaTokenizer", **fields):
    def make():
        tokenizer_config(family, tokenizer_class=tokenizer_class, **fields)()
        subwords = ["<unk>", "<s>", "</s>", "<end>", "▁", *"abefghilmnoprstuvwy", "▁t", "▁s"]
        pairs = models.BPE({subword: at for at, subword in enumerate(subwords)}, [("▁", "t"), ("▁", "s")])
        pairs.fuse_unk = pairs.byte_fallback = True
        pairs.unk_token = fields.get("unk_token")
        Tokenizer(pairs).save("model/tokenizer.json")

    return make


def qwen_words():
    """GPT-2's way to cut words would keep the second merge from applying."""
    tokenizer_config("qwen2", **_marks("<end>"))()
    tokenizer = byte_tokenizer()
    tokenizer.model = models.BPE(tokenizer.get_vocab() | {"[S": 259}, [("Ġ", "t"), ("[", "S")])
    tokenizer.save("model/tokenizer.json")


def _marks(usual, **others):
    return {f"{role}_token": usual for role in ("bos", "eos", "unk", "pad", "mask")} | others


TOKENIZERS = {
    "cased": tokenizer_config("bert", do_lower_case=False),
    "accents": tokenizer_config("bert", strip_accents=False, tokenize_chinese_chars=False),
    "short": tokenizer_config("bert", model_max_length=7, truncation_side="left"),
    "split special": tokenizer_config("bert", split_special_tokens=True),
    "other marks": with_files("bert", {"special_tokens_map.json": {"cls_token": ".", "mask_token": "<new>"}}),
    "added": tokenizer_config("bert", added_tokens_decoder={"17": {"content": "film was", "normalized": True}}),
    "plain class": tokenizer_config("bert", tokenizer_class="PreTrainedTokenizerFast", do_lower_case=False),
    "vocab.txt": only_word_pieces,
    "merges.txt": only_byte_pairs,
    "prefix space": tokenizer_config("gpt2", add_prefix_space=True, additional_special_tokens=["<end>"]),
    "legacy": sentence_pieces(legacy=True, additional_special_tokens=["<new>"]),
    "no first space": sentence_pieces(add_prefix_space=False),
    "Qwen's words": qwen_words,
    "Gemma's spaces": sentence_pieces("gemma3_text", "GemmaTokenizer", **_marks("<s>", unk_token="<unk>")),
    "MPNet's marks": tokenizer_config(
        "mpnet", model_max_length=10, **_marks("[SEP]", unk_token="[UNK]", cls_token=".", sep_token="_")
    ),
}


def closing_token(**changes):
    def make():
        publish("gpt2", architectures=["GPT2ForSequenceClassification"], **changes)
        tokenizer = Tokenizer.from_file("model/tokenizer.json")
        tokenizer.post_processor = processors.TemplateProcessing(single="$A <end>", special_tokens=[("<end>", END)])
        tokenizer.add_special_tokens(["<end>"])
        tokenizer.save("model/tokenizer.json")

    return make


CLASSIFIERS = {
    "padding is the end": closing_token(pad_token_id=END),
    "padding is another": closing_token(pad_token_id=0),
    "gpt2 aliases": closing_token(num_attention_heads=4, num_hidden_layers=2),
    "distilbert aliases": with_files(
        "distilbert",
        {},
        architectures=["DistilBertForSequenceClassification"],
        num_attention_heads=4,
        hidden_act="relu",
    ),
}


def sentence_model(pooling, *steps, saved_as="BertModel", **settings):
    def make():
        publish("bert", architectures=["BertForSequenceClassification"])
        config = json.loads(Path("model/config.json").read_text()) | {"architectures": [saved_as]}
        kinds = ["Transformer", "Pooling", *steps]
        modules = [
            {
                "idx": at,
                "name": str(at),
                "path": f"{at}_{kind}" * bool(at),
                "type": f"sentence_transformers.models.{kind}",
            }
            for at, kind in enumerate(kinds)
        ]
        files = {"config.json": config, "modules.json": modules, "sentence_bert_config.json": settings}
        files["tokenizer_config.json"] = {"do_lower_case": False}
        write_files(files | {"1_Pooling/config.json": {"word_embedding_dimension": 8} | pooling})
        if "Dense" in steps:
            tanh, random = "torch.nn.modules.activation.Tanh", np.random.default_rng(0)
            write_files({"2_Dense/config.json": {"in_features": 16, "out_features": 5, "activation_function": tanh}})
            tensors = {"linear.weight": random.normal(0, 0.3, (5, 16)), "linear.bias": random.normal(size=5)}
            save_file({name: values.astype("f") for name, values in tensors.items()}, "model/2_Dense/model.safetensors")

    return make


SENTENCES = {
    "first": sentence_model({"pooling_mode_cls_token": True}, "Normalize", max_seq_length=6, do_lower_case=True),
    "last": sentence_model({"pooling_mode": "lasttoken"}),
    "saved as another class": sentence_model({"pooling_mode": "mean"}, saved_as="BertForMaskedLM"),
    "dense": sentence_model({"pooling_mode_mean_tokens": True, "pooling_mode_max_tokens": True}, "Dense", "Normalize"),
}

GENERATIONS = {
    "start token": {},
    "penalty": {"repetition_penalty": 3.0},
    "no repeats": {"no_repeat_ngram_size": 1},
    "suppressed": {"suppress_tokens": list(range(0, 256, 2)), "begin_suppress_tokens": list(range(1, 200))},
    "bad words": {"bad_words_ids": [[number] for number in range(100)] + [[n, n] for n in range(261)]},
    "least length": {"eos_token_id": list(range(200)), "min_new_tokens": 5},
}


def writer(fields):
    with_files("llama", {"generation_config.json": {"do_sample": False, "max_new_tokens": NEW_TOKENS} | fields})()


PROCESSORS = {
    "CLIP": {"image_processor_type": "CLIPImageProcessor", "size": 20, "crop_size": 16},
    "CLIP's crop": {"feature_extractor_type": "CLIPFeatureExtractor"},
    "DeiT": {"image_processor_type": "DeiTImageProcessor"},
    "BiT, square": {
        "image_processor_type": "BitImageProcessor",
        "size": 20,
        "default_to_square": True,
        "crop_size": 16,
    },
    "ViT never crops unasked": {"image_processor_type": "ViTImageProcessor", "size": 20, "crop_size": 16},
    "ConvNeXt never crops unasked": {"size": 20, "crop_size": 16},
    "only cropped": {"image_processor_type": "DeiTImageProcessor", "do_resize": False, "crop_size": 45},
    "bytes": {"size": 16, "do_rescale": False, "do_normalize": False, "resample": 0},
}


def image_model(fields):
    """Returns its one image."""
    with_files("resnet", {"preprocessor_config.json": fields})()
    image = Image.fromarray(np.random.default_rng(0).integers(0, 256, (40, 71, 3), np.uint8))
    for name in "ab":
        Path("images", name).mkdir(parents=True)
        image.save(f"images/{name}/1.png")
    return image


def thinned(pixels):
    """Enough of an image (C, H, W) to tell it from another."""
    return np.concatenate([pixels.shape, pixels.ravel()[:: pixels.size // 97]])


_KINDS = {"full_attention": {"rope_theta": 9.0}, "sliding_attention": {"rope_type": "default", "rope_theta": 70.0}}
_BY_KIND = {"layer_types": list(_KINDS), "rope_parameters": _KINDS, "rope_scaling": None}
_BIASES = dict.fromkeys(("norm_bias", "attention_bias", "mlp_bias", "classifier_bias"), True)
_LONG = np.random.default_rng(0).integers(4, 17, (1, 150))
_SHORT = _LONG[:, :12]  # for rotary angles, which `transformers` computes in float32
_WIDE = np.random.default_rng(0).normal(size=(2, 3, 13, 30))
# A family, changes to its config, and an input. Only the last steps' output is stored.
VARIANTS = {
    "every bucket": ("mpnet", {"max_position_embeddings": 152}, _LONG),
    "gemma by layer type": ("gemma3_text", _BY_KIND, _SHORT),
    "gemma in both directions": ("gemma3_text", {"use_bidirectional_attention": True, "sliding_window": 4}, _SHORT),
    "modernbert by layer type": ("modernbert", _BY_KIND | _BIASES, _SHORT),
    "dinov2 gated, on a wide image": ("dinov2", {"use_swiglu_ffn": True}, _WIDE),
}
