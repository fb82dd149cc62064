"""Holds the `pretrained` layer against `transformers`, from raw text and pictures: compare_pretrained.py [GLOB...].

Published models, which it downloads (3.6 GB): their outputs, greedy text, and exported folders after fine-tuning.
Then every head of every family, on tiny random models. `make compare-pretrained` sets up what it needs.
"""

import argparse
import csv
import functools
import subprocess
import sys
import tempfile
from fnmatch import fnmatch
from pathlib import Path

import numpy as np
import torch
import transformers
import yaml
from PIL import Image
from transformers.image_utils import load_image

TEXTS = [
    "Who wrote the novel Middlemarch?",
    "The parcel (no. 48213) arrived late, soaked, and open.\nI'd like my €25.50 back!",
    "Überraschung: naïve cafés in São Paulo sell 抹茶 — Привет, мир 🙂",
    "ok",
    "unbelievably antidisestablishmentarian " * 12 + "end",
]
PROMPTS = ["The capital of France is", "def fibonacci(n):\n"]
CHAT = "<|im_start|>user\nWhat is 2 + 2?<|im_end|>\n<|im_start|>assistant\n"  # its answer ends in the end token
NEW_TOKENS = 24
UNSTABLE = 3e-5  # of the largest output
PUBLISHED = {  # each with its tolerance, as a share of the largest output
    "sentence-transformers/all-MiniLM-L6-v2": 1e-4,
    "sentence-transformers/all-mpnet-base-v2": 1e-4,
    "answerdotai/ModernBERT-base": 1e-4,
    "distilbert/distilbert-base-uncased": 1e-4,
    "dslim/bert-base-NER": 1e-4,
    "FacebookAI/xlm-roberta-base": 1e-4,
    "distilbert/distilgpt2": 1e-4,
    "HuggingFaceTB/SmolLM2-135M-Instruct": 1e-4,
    "microsoft/resnet-18": 1e-3,
    "google/vit-base-patch16-224": 1e-4,
    "facebook/dinov2-small": 1e-4,
}
ENCODER_HEADS = ("ForMaskedLM", "ForSequenceClassification", "ForTokenClassification")
SIZES = {"vocab_size": 40, "hidden_size": 24, "num_hidden_layers": 2, "num_attention_heads": 3, "num_labels": 3}
ENCODERS = ("Bert", "DistilBert", "Roberta", "XLMRoberta", "MPNet")
DECODER = SIZES | {"intermediate_size": 30, "num_key_value_heads": 1, "head_dim": 12, "pad_token_id": 0}
WINDOW = {"sliding_window": 70, "layer_types": ["sliding_attention", "full_attention"]}
LLAMA3 = {"rope_type": "llama3", "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0}
DECODERS = {
    "Mistral": DECODER | {"sliding_window": 70},
    "Qwen2": DECODER,
    "Qwen3": DECODER | WINDOW | {"use_sliding_window": True},
}
STEPS = 200  # past a window, and the last bucket of relative positions
TINY = {
    **{f"{family}{head}": SIZES for family in ENCODERS for head in ENCODER_HEADS},
    **{f"ModernBert{head}": SIZES | {"intermediate_size": 30, "pad_token_id": 0} for head in ENCODER_HEADS},
    **{
        f"{family}For{task}": DECODERS[family] for family in DECODERS for task in ("CausalLM", "SequenceClassification")
    },
    "Gemma3ForCausalLM": DECODER | WINDOW,
    "Gemma3TextForSequenceClassification": DECODER | WINDOW | {"use_bidirectional_attention": True},
    "Dinov2ForImageClassification": {key: SIZES[key] for key in SIZES.keys() - {"vocab_size"}}
    | {"image_size": 20, "patch_size": 4, "use_swiglu_ffn": True},
    "GPT2LMHeadModel": SIZES,
    "GPT2ForSequenceClassification": SIZES | {"pad_token_id": 0},
    "LlamaForCausalLM": DECODER | {"attention_bias": True, "rope_parameters": LLAMA3},
    "LlamaForSequenceClassification": SIZES | {"intermediate_size": 30, "mlp_bias": True, "pad_token_id": 0},
    "ViTForImageClassification": SIZES | {"image_size": [16, 24], "patch_size": 8},
    "ResNetForImageClassification": {
        "num_labels": 3,
        "depths": [1, 2],
        "hidden_sizes": [8, 16],
        "downsample_in_first_stage": True,
        "downsample_in_bottleneck": True,
    },
}


def trainctl(*words):
    done = subprocess.run([sys.executable, "-m", "trainctl", *map(str, words)], capture_output=True, text=True)
    if done.returncode:
        raise RuntimeError(f"trainctl {words[0]}: {done.stderr.strip()}")
    return done.stdout


def train(folder, name, **config):
    usual = {"loss": "softmax_cross_entropy", "optimizer": {"type": "sgd", "learning_rate": 0.01}}
    (folder / f"{name}.yaml").write_text(yaml.safe_dump(usual | config))
    trainctl("train", folder / f"{name}.yaml", "--out", folder / name)
    return folder / name


def outputs(run, data):
    """The pretrained layer's, for each example, without padding."""
    trainctl("predict", run, "--data", data, "--layer", "trunk", "--out", run / "found.npz")
    found = np.load(run / "found.npz")
    lengths = found.get("lengths", [None] * len(found["outputs"]))
    return [values[:length] for values, length in zip(found["outputs"], lengths, strict=True)]


def error(ours, theirs):
    if [values.shape for values in ours] != [values.shape for values in theirs]:
        return np.inf
    return max(np.abs(a - b).max() for a, b in zip(ours, theirs, strict=True)) / max(np.abs(b).max() for b in theirs)


def loaded(kind, model):
    """An export may lack only a pooler, where the published model has none."""
    network, report = kind.from_pretrained(model, dtype=torch.float32, output_loading_info=True)
    faults = [*report["missing_keys"], *report["unexpected_keys"]] if isinstance(model, Path) else []
    if faults := [key for key in faults if "pooler" not in key]:
        raise RuntimeError(f"{model} does not fit {kind.__name__}: {faults}")
    return network.eval()


@torch.no_grad()
def reference(model, kind, pictures):
    """In float64, since some models amplify float32's rounding, which would then be counted twice."""
    network = loaded(kind, model)
    if pictures:
        prepare = transformers.AutoImageProcessor.from_pretrained(model)
        inputs = [prepare(load_image(str(path)), return_tensors="pt") for path in pictures]
    else:
        prepare = transformers.AutoTokenizer.from_pretrained(model)
        inputs = [prepare(text, return_tensors="pt") for text in TEXTS]
    single = [network(**each)[0][0].numpy() for each in inputs]
    double = [network.double()(**(each.to(torch.float64) if pictures else each))[0][0].numpy() for each in inputs]
    return without_unstable_steps(double, single)


def without_unstable_steps(double, single):
    """Float32 cannot give an odd step, such as one of ViT's patches: transformers' own misses it too."""
    limit = UNSTABLE * max(np.abs(own).max() for own in double)
    unstable = [(np.abs(a - b) > limit).any(axis=-1, keepdims=True) for a, b in zip(double, single, strict=True)]
    count, total = sum(map(np.count_nonzero, unstable)), sum(map(np.size, unstable))
    if not 0 < count <= total / 200:
        return double
    print(f"  {count} of {total} steps left out: transformers in float32 is over {UNSTABLE} from itself in float64")
    return [np.ma.array(a, mask=np.broadcast_to(b, a.shape)) for a, b in zip(double, unstable, strict=True)]


def write_pictures(folder):
    """Smooth patterns with noise: wide, tall, small and grey."""
    random, paths = np.random.default_rng(0), []
    for number, (size, mode) in enumerate([((501, 333), "RGB"), ((240, 427), "RGB"), ((61, 50), "L")]):
        smooth = Image.fromarray(random.integers(0, 200, (9, 9, 3), np.uint8)).resize(size)
        paths.append(folder / f"class{number}" / f"picture.{'png' if number else 'jpg'}")
        paths[-1].parent.mkdir(parents=True)
        Image.fromarray(smooth + random.integers(0, 55, (*size[::-1], 3), np.uint8)).convert(mode).save(paths[-1])
    return paths


def compare_published(model, folder):
    """Yields what was compared, and its error; or whether it is the same."""
    config = transformers.AutoConfig.from_pretrained(model)
    family, pictures = config.model_type, []
    if family in ("resnet", "vit", "dinov2"):
        pictures = write_pictures(path := folder / "pictures")
        data = {"source": "images", "train": str(path)}
    else:
        with (path := folder / "texts.csv").open("w", newline="", encoding="utf-8") as file:
            csv.writer(file).writerows([("text", "label"), *((text, "ab"[at % 2]) for at, text in enumerate(TEXTS))])
        data = {"source": "table", "train": str(path), "target": "label", "text_columns": "text"}

    def classifier(name, head=False, **more):
        pooling = [] if head and pictures else ["global_avg_pool"]
        layers = [{"type": "pretrained", "name": "trunk", "model": model, "head": head}, *pooling]
        return train(folder, name, data=data, network=[*layers, {"type": "dense", "units": "auto"}], **more)

    published = reference(model, transformers.AutoModel, pictures)
    yield "hidden states", error(outputs(classifier("trunk", train={"epochs": 0}), path), published)
    if not model.startswith("sentence-transformers/") and family != "dinov2":  # which have no such head
        theirs = reference(model, getattr(transformers, config.architectures[0]), pictures)
        yield "head", error(outputs(classifier("head", True, train={"epochs": 0}), path), theirs)
    if family in ("gpt2", "llama"):
        yield "greedy text", same_greedy_text(model, folder, PROMPTS + [CHAT] * (family == "llama"))

    adapters = [{"match": "trunk.*", "grad_req": "null"}, {"match": "trunk.layers.*", "lora": {"rank": 4}}]
    lora = {"params": adapters, "optimizer": "adam"} if family in ("llama", "xlm-roberta") else {}
    run = classifier("tuned", train={"epochs": 2}, **lora)
    trainctl("export", run, "--format", "transformers", "--layer", "trunk", "--out", folder / "exported")
    tuned = outputs(run, path)
    yield "moved by fine-tuning", error(tuned, published) > 10 * PUBLISHED[model]
    yield "exported", error(tuned, reference(folder / "exported", transformers.AutoModel, pictures))


def same_greedy_text(model, folder, prompts):
    (folder / "text.txt").write_text("\n".join(TEXTS), encoding="utf-8")
    network = [{"type": "pretrained", "name": "trunk", "model": model, "head": True}]
    data = {"source": "text", "train": str(folder / "text.txt")}
    run = train(folder, "writer", data=data, network=network, train={"epochs": 0, "batch_size": 1})
    theirs, tokenizer = (
        loaded(transformers.AutoModelForCausalLM, model),
        transformers.AutoTokenizer.from_pretrained(model),
    )
    for prompt in prompts:
        ids = theirs.generate(**tokenizer(prompt, return_tensors="pt"), do_sample=False, max_new_tokens=NEW_TOKENS)[0]
        wanted = tokenizer.decode(ids[:-1] if ids[-1] == tokenizer.eos_token_id else ids)
        found = trainctl("generate", run, "--prompt", prompt, "--temperature", 0, "--length", NEW_TOKENS)
        if found != wanted + "\n":
            print(f"  ours: {found!r}\n  theirs: {wanted!r}")
            return False
    return True


@torch.no_grad()
def compare_tiny(name, folder):
    """Saved in shards of bfloat16."""
    torch.manual_seed(0)
    kind, random = getattr(transformers, name), np.random.default_rng(0)
    network = kind(kind.config_class(**TINY[name]))
    for parameter in network.parameters():
        parameter.add_(0.1 * torch.randn_like(parameter))
    network.to(torch.bfloat16).save_pretrained(folder / "model", max_shard_size="10KB")
    x = random.normal(size=(4, 3, 16, 24)).astype(np.float32) if "Image" in name else random.integers(3, 40, (4, STEPS))
    np.savez(folder / "data.npz", x=x)

    def theirs(model):
        return list(loaded(kind, model)(torch.from_numpy(x))[0].numpy())

    config = {
        "data": {"source": "npz", "train": str(folder / "data.npz")},
        "network": [{"type": "pretrained", "name": "trunk", "model": str(folder / "model"), "head": True}],
        "loss": "output_sum",
    }
    run = train(folder, "head", **config, train={"epochs": 0})
    yield "head", error(outputs(run, folder / "data.npz"), theirs(folder / "model"))
    run = train(folder, "tuned", **config, train={"epochs": 1}, optimizer={"type": "adam", "learning_rate": 0.01})
    trainctl("export", run, "--format", "transformers", "--out", folder / "exported")
    yield "exported", error(outputs(run, folder / "data.npz"), theirs(folder / "exported"))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("globs", nargs="*", default=["*"], help="such as '*MiniLM*', or 'tiny/*'")
    globs, results = parser.parse_args().globs, []
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    cases = {model: functools.partial(compare_published, model) for model in PUBLISHED}
    cases |= {f"tiny/{name}": functools.partial(compare_tiny, name) for name in TINY}
    for name in (name for name in cases if any(fnmatch(name, glob) for glob in globs)):
        with tempfile.TemporaryDirectory() as folder:
            for what, found in cases[name](Path(folder)):
                is_verdict = isinstance(found, bool | np.bool_)
                results.append(found if is_verdict else found <= PUBLISHED.get(name, 1e-4))
                figure = ("yes" if found else "no") if is_verdict else f"{found:.1e}"
                print(f"{name:<42}{what:<22}{figure:<9}{'' if results[-1] else 'FAILED'}", flush=True)
    print(f"{sum(results)} passed, {len(results) - sum(results)} failed")
    return 0 if results and all(results) else 1


if __name__ == "__main__":
    sys.exit(main())
