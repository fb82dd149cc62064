"""A published model's files: in a folder, or on the Hugging Face hub and in its cache."""

import contextlib
import functools
import json
import os
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from trainctl.core.errors import ConfigError, DataError, TrainctlError
from trainctl.core.extras import require
from trainctl.core.wording import quoted

CONFIG, TOKENIZER, PREPROCESSOR = "config.json", "tokenizer.json", "preprocessor_config.json"
GENERATION, WEIGHTS, INDEX = "generation_config.json", "model.safetensors", "model.safetensors.index.json"
TOKENIZER_CONFIG, SPECIAL_TOKENS, ADDED_TOKENS = "tokenizer_config.json", "special_tokens_map.json", "added_tokens.json"
WORD_PIECES, BYTE_PAIRS, MERGES, PROCESSOR = "vocab.txt", "vocab.json", "merges.txt", "processor_config.json"
VOCABULARIES = (TOKENIZER, WORD_PIECES, BYTE_PAIRS, MERGES)  # the first makes the others needless
MODULES, SENTENCE_CONFIG, CHAT_TEMPLATE = "modules.json", "sentence_bert_config.json", "chat_template.jinja"
SENTENCE_MODEL, MODULE_FOLDER = "config_sentence_transformers.json", r"[0-9]+_[A-Za-z]+"
ADAPTER_CONFIG, ADAPTER_WEIGHTS = "adapter_config.json", "adapter_model.safetensors"
# A trained model keeps these, to read its data and to be exported.
_KEPT_FILES = (
    CONFIG, PREPROCESSOR, PROCESSOR, GENERATION, *VOCABULARIES, TOKENIZER_CONFIG, SPECIAL_TOKENS, ADDED_TOKENS,
    CHAT_TEMPLATE, MODULES, SENTENCE_CONFIG, SENTENCE_MODEL,
)  # fmt: skip
_MODULE_FILES = "[0-9]*_*/"
_LARGEST_TEXT = 40 * 10**6


@dataclass(frozen=True)
class Repository:
    model: str  # a folder's absolute path, or a name on the hub
    folder: Path  # where its small files are
    revision: str | None = None  # the hub's commit

    @classmethod
    def open(cls, model: str, revision: str | None) -> "Repository":
        """From the hub, this fetches all but the weights."""
        if os.path.isabs(model):
            if not os.path.isdir(model):
                problem = "is a file" if os.path.exists(model) else "does not exist"
                raise ConfigError(f"{model} {problem}. Name a folder that contains {CONFIG} and {WEIGHTS}.", ("model",))
            if revision is not None:
                raise ConfigError(f"is for a model on the hub, but {model} is a folder. Remove it.", ("revision",))
            return cls(model, Path(model))
        with _asking_hub(model, revision) as hub, _library("utils").disable_progress_bars():
            fetch = functools.partial(
                hub.snapshot_download, model, allow_patterns=[*_KEPT_FILES, INDEX, _MODULE_FILES + CONFIG]
            )
            try:
                folder = Path(fetch(revision=revision))
            except _library("errors").LocalEntryNotFoundError as problem:
                if not isinstance(problem.__cause__, _library("errors").HfHubHTTPError):
                    raise
                # A mirror's listing may name a commit that it lacks. A file tells the one that it has.
                folder = Path(fetch(revision=Path(hub.hf_hub_download(model, CONFIG, revision=revision)).parent.name))
        return cls(model, folder, folder.name)

    def texts(self) -> dict[str, str]:
        """Those of the kept files that it has."""
        if not (self.folder / CONFIG).is_file():
            raise ConfigError(f"{self.model} has no {CONFIG}, so it is not in the `transformers` format.", ("model",))
        needless = VOCABULARIES[1:] if (self.folder / TOKENIZER).is_file() else ()
        return {
            name: self.text(name) for name in model_files(self.folder) if is_model_file(name) and name not in needless
        }

    def weight_files(self, modules: Sequence[str] = ()) -> list[Path]:
        """With those in the folders `modules`. From the hub, they are downloaded now, unless they are in the cache."""
        names = [WEIGHTS]
        if (self.folder / INDEX).is_file() and not (self.folder / WEIGHTS).is_file():
            shards = json_object(self.text(INDEX), f"{self.model}: {INDEX}").get("weight_map")
            if not isinstance(shards, dict) or not all(map(_is_shard_name, shards.values())):
                raise DataError(f"{self.model}: the weight_map of {INDEX} must name .safetensors files beside it.")
            names = sorted(set(shards.values()))
        names += [f"{module}/{WEIGHTS}" for module in modules]
        for name in names:
            if self.revision and not (self.folder / name).is_file():
                absent = _library("errors").RemoteEntryNotFoundError
                with _asking_hub(self.model, self.revision) as hub, contextlib.suppress(absent):
                    hub.hf_hub_download(self.model, name, revision=self.revision)
            if Path(name).name == WEIGHTS and not (self.folder / name).is_file():
                raise DataError(
                    f"{self.model} has no {name}. Weights in a pickle, such as pytorch_model.bin, are never read, "
                    "as a pickle can run code. Choose a model or a `revision` with safetensors, or convert it: load "
                    "it in `transformers`, call save_pretrained(FOLDER), and name that folder."
                )
        return [self.folder / name for name in names]

    def text(self, name: str) -> str:
        path = self.folder / name
        try:
            if path.stat().st_size > _LARGEST_TEXT:
                raise DataError(f"{path} has more than {_LARGEST_TEXT // 10**6} MB, the limit for such a file.")
            return path.read_text(encoding="utf-8-sig")
        except OSError as problem:
            raise DataError(f"Cannot read {path}: {problem.strerror}.") from None
        except UnicodeError:
            raise DataError(f"{path} is damaged: it is not UTF-8 text.") from None


def model_files(folder: Path) -> list[str]:
    """The names of those in a folder that a run keeps or an export writes."""
    modules = sorted(path.name for path in folder.glob(_MODULE_FILES) if re.fullmatch(MODULE_FOLDER, path.name))
    names = [*_KEPT_FILES, WEIGHTS, *(f"{module}/{name}" for module in modules for name in (CONFIG, WEIGHTS))]
    return [name for name in (*names, ADAPTER_CONFIG, ADAPTER_WEIGHTS) if (folder / name).is_file()]


def is_model_file(name: str) -> bool:
    return name in _KEPT_FILES or bool(re.fullmatch(f"{MODULE_FOLDER}/{re.escape(CONFIG)}", name))


def json_object(text: str, what: str) -> dict[str, Any]:
    try:
        found = json.loads(text)
        json.dumps(found, ensure_ascii=False).encode()  # JSON can spell half a character, which no library takes
    except (ValueError, RecursionError) as problem:
        raise DataError(f"{what} is damaged: it is truncated, or not JSON ({problem}).") from None
    if not isinstance(found, dict):
        raise DataError(f"{what} is damaged: it is not a JSON object.")
    return found


def _is_shard_name(name: object) -> bool:
    return isinstance(name, str) and name.endswith(".safetensors") and name.isprintable() and Path(name).name == name


def _library(part: str) -> Any:
    return require(f"huggingface_hub.{part}", "pretrained")


@contextlib.contextmanager
def _asking_hub(model: str, revision: str | None) -> Iterator[Any]:
    hub, errors = require("huggingface_hub", "pretrained"), _library("errors")
    try:
        yield hub
    except errors.GatedRepoError:
        raise TrainctlError(
            f"{model} is gated. Accept its terms on its page on the Hugging Face hub, then log in with "
            "`hf auth login`, or set HF_TOKEN."
        ) from None
    except errors.RevisionNotFoundError:
        raise ConfigError(f"{model} has no revision {quoted(revision or 'main')}.", ("revision",)) from None
    except (errors.RepositoryNotFoundError, errors.HFValidationError):
        raise ConfigError(
            f"{quoted(model)} is neither a folder nor a model on the Hugging Face hub, whose names look like "
            "sentence-transformers/all-MiniLM-L6-v2. Check the spelling; for a private model, set HF_TOKEN.",
            ("model",),
        ) from None
    except Exception as problem:  # the library lets its HTTP client's own errors through
        if _library("constants").HF_HUB_OFFLINE:
            raise TrainctlError(
                f"{model} is not in the Hugging Face cache, and HF_HUB_OFFLINE is set. Unset it to download the model."
            ) from problem
        cause = str(problem.__cause__ or problem).strip().partition("\n")[0].rstrip(".")
        raise TrainctlError(
            f"Cannot download {model} from the Hugging Face hub: {cause}. Check the name, the network and the free "
            "disk space, and run the command again; or copy the model to this machine, and name its folder."
        ) from problem
