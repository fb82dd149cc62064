"""Stores what `transformers` computes for the tiny models, in float64, as expected.npz.

Run it in the environment that `make compare-pretrained` makes, with sentence-transformers added.
"""

import contextlib
import tempfile
from pathlib import Path

import numpy as np
import settings_cases as cases
import torch
import transformers
from sentence_transformers import SentenceTransformer
from tiny_models import CONFIGS, arrays, publish


@contextlib.contextmanager
def in_new_folder():
    with tempfile.TemporaryDirectory() as folder, contextlib.chdir(folder), torch.no_grad():
        yield


def encoded(text):
    tokenizer = transformers.AutoTokenizer.from_pretrained("model")
    longest = min(tokenizer.model_max_length, transformers.AutoConfig.from_pretrained("model").max_position_embeddings)
    return tokenizer(text, truncation=True, max_length=longest, return_tensors="pt")["input_ids"]


def tokenizer_as_saved():
    """The tiny tokenizers are not of the class that their families usually have."""
    Path("model/tokenizer_config.json").write_text('{"tokenizer_class": "PreTrainedTokenizerFast"}')


expected = {}
for family, config in CONFIGS.items():
    with in_new_folder():
        publish(family)
        arrays(family)
        x = torch.from_numpy(np.load("data.npz")["x"])
        kinds = {"last_hidden_state": transformers.AutoModel, "logits": getattr(transformers, *config["architectures"])}
        for output, kind in kinds.items():
            network = kind.from_pretrained("model", dtype=torch.float64).eval()
            expected[f"{family} {output}"] = network(x)[output].float().numpy()
for name, (family, changes, x) in cases.VARIANTS.items():
    with in_new_folder():
        publish(family, **changes)
        network = transformers.AutoModel.from_pretrained("model", dtype=torch.float64).eval()
        expected[name] = network(torch.from_numpy(x)).last_hidden_state[:, -9:].float().numpy()
for name, make in cases.TOKENIZERS.items():
    with in_new_folder():
        make()
        expected[name] = np.concatenate([encoded(text)[0] for text in cases.TEXTS])
for name, make in cases.CLASSIFIERS.items():
    with in_new_folder():
        make(), tokenizer_as_saved()
        network = transformers.AutoModelForSequenceClassification.from_pretrained("model")
        expected[name] = np.concatenate([network(encoded(text)).logits for text in cases.TEXTS])
for name, make in cases.SENTENCES.items():
    with in_new_folder():
        make()
        expected[name] = SentenceTransformer("./model").encode(cases.TEXTS)
for name, fields in cases.GENERATIONS.items():
    with in_new_folder():
        cases.writer(fields), tokenizer_as_saved()
        prompt = encoded(cases.PROMPT)
        ids = transformers.AutoModelForCausalLM.from_pretrained("model").generate(prompt)[0, prompt.shape[1] :]
        expected[name] = np.array([number for number in ids.tolist() if number not in fields.get("eos_token_id", ())])
for name, fields in cases.PROCESSORS.items():
    with in_new_folder():
        image = cases.image_model(fields)
        processor = transformers.AutoImageProcessor.from_pretrained("model", backend="pil")
        expected[name] = cases.thinned(processor(image)["pixel_values"][0])
np.savez_compressed(Path(__file__).with_name("expected.npz"), **expected)
