"""tokenizer_config.json and its companions, which `transformers` lays over tokenizer.json or a bare vocabulary."""

import json
from collections.abc import Callable, Mapping
from typing import Annotated, Any, Literal

import msgspec

from trainctl.core.errors import ConfigError
from trainctl.core.extras import require
from trainctl.core.settings.base import Natural
from trainctl.pretrained.fields import Allowed, Fields, check_fields, names, read_fields, refuse, unusable
from trainctl.pretrained.hub import (
    ADDED_TOKENS,
    BYTE_PAIRS,
    MERGES,
    SPECIAL_TOKENS,
    TOKENIZER,
    TOKENIZER_CONFIG,
    WORD_PIECES,
)
from trainctl.pretrained.tokenizer import Tokenizer, engine_of, marks_of

_CLASSES = {
    "BertTokenizer": "bert", "DistilBertTokenizer": "bert", "ElectraTokenizer": "bert", "RobertaTokenizer": "roberta",
    "XLMRobertaTokenizer": "xlm-roberta", "GPT2Tokenizer": "gpt2", "LlamaTokenizer": "llama",
    "MPNetTokenizer": "mpnet", "Qwen2Tokenizer": "qwen2", "GemmaTokenizer": "gemma",
    "PreTrainedTokenizer": "plain", "TokenizersBackend": "plain",
}  # fmt: skip
_ALGORITHMS = {"bert": "WordPiece", "mpnet": "WordPiece", "xlm-roberta": "Unigram"}
_ALGORITHMS |= dict.fromkeys(("roberta", "gpt2", "llama", "qwen2", "gemma"), "BPE")
# Qwen's tokenizer cuts a text into these before it merges bytes.
_QWEN_WORDS = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)
_ROBERTA = {"bos": "<s>", "eos": "</s>", "cls": "<s>", "sep": "</s>", "unk": "<unk>", "pad": "<pad>", "mask": "<mask>"}
_USUAL_TOKENS = {
    "bert": {role: f"[{role.upper()}]" for role in ("unk", "sep", "pad", "cls", "mask")},
    "roberta": _ROBERTA,
    "xlm-roberta": _ROBERTA,
    "gpt2": dict.fromkeys(("bos", "eos", "unk"), "<|endoftext|>"),
    "llama": {"bos": "<s>", "eos": "</s>", "unk": "<unk>"},
    "mpnet": _ROBERTA | {"unk": "[UNK]"},
    "qwen2": dict.fromkeys(("eos", "unk", "pad"), "<|endoftext|>"),
    "gemma": {role: f"<{role}>" for role in ("bos", "eos", "unk", "pad", "mask")},
}
_ALLOWED: Allowed = {
    "tokenizer_class": tuple(name + ending for name in _CLASSES for ending in ("", "Fast")),
    "init_inputs": ([],),
    "fix_mistral_regex": (False,),
    "sp_model_kwargs": ({},),
}
# For padding, pairs, decoding, offsets and chats; or left over from tokenizers in Python, and no longer read.
_HARMLESS = names("""
    padding_side pad_to_multiple_of pad_token_type_id padding max_length stride truncation truncation_strategy
    model_input_names return_tensors return_token_type_ids clean_up_tokenization_spaces errors trim_offsets
    spaces_between_special_tokens chat_template use_default_system_prompt response_template response_schema
    do_basic_tokenize never_split keep_accents vocab_size backend is_local local_files_only from_slow use_fast
    processor_class verbose
""")


class _Token(msgspec.Struct):
    content: str
    single_word: bool = False
    lstrip: bool = False
    rstrip: bool = False
    normalized: bool | None = None
    special: bool = False


class TokenizerConfig(msgspec.Struct):
    do_lower_case: bool = True
    strip_accents: bool | None = None
    tokenize_chinese_chars: bool = True
    add_prefix_space: bool | None = None
    legacy: bool = False
    add_bos_token: bool | None = None
    add_eos_token: bool | None = None
    model_max_length: Annotated[float, msgspec.Meta(ge=1)] | None = None  # 1e30 stands for no limit
    truncation_side: Literal["left", "right"] = "right"
    split_special_tokens: bool = False
    added_tokens_decoder: dict[Natural, _Token] = {}
    special: dict[str, str | _Token] = {}  # by role, from the fields ROLE_token and the lists of further ones

    def token(self, role: str) -> str | None:
        token = self.special.get(role)
        return token.content if isinstance(token, _Token) else token


def read_tokenizer_config(fields_of: Callable[[str], Fields], model: str) -> TokenizerConfig:
    fields = dict(fields_of(TOKENIZER_CONFIG))
    if "added_tokens_decoder" not in fields:  # which took the place of the other two files
        fields |= fields_of(SPECIAL_TOKENS)
        added = fields_of(ADDED_TOKENS).items()
        fields["added_tokens_decoder"] = {str(number): {"content": token} for token, number in added}
    if isinstance(added_tokens := fields["added_tokens_decoder"], dict):
        fields["added_tokens_decoder"] = {int(key) if key.isdecimal() else key: to for key, to in added_tokens.items()}
    fields.setdefault("model_max_length", fields.get("max_len"))
    special = {}
    for name in list(fields):
        if name.endswith("_token") and not name.startswith("add_"):
            special[name.removesuffix("_token")] = fields.pop(name)
        elif name in ("additional_special_tokens", "extra_special_tokens", "model_specific_special_tokens"):
            more = fields.pop(name) or []
            more = list(more.values()) if isinstance(more, dict) else more if isinstance(more, list) else [more]
            special |= {f"{name}.{number}": token for number, token in enumerate(more)}
    fields["special"] = {role: token for role, token in special.items() if token}
    return read_fields(fields, TokenizerConfig, {*_HARMLESS, "max_len"}, _ALLOWED, model, TOKENIZER_CONFIG)


def checked_class(name: object, model: str, file: str) -> str:
    check_fields({"tokenizer_class": name}, (), _ALLOWED, model, file)
    return str(name)


def tokenizer_definition(files: Mapping[str, str], config: TokenizerConfig, name: str, size: int, model: str) -> str:
    """A tokenizer.json with the settings in it. `name` is the tokenizer's class, and `size` the model's ids."""
    if TOKENIZER in files and not files.keys() & {TOKENIZER_CONFIG, SPECIAL_TOKENS, ADDED_TOKENS}:
        return files[TOKENIZER]
    kind = _CLASSES[name.removesuffix("Fast")]
    engine = _from_file(files[TOKENIZER], size) if TOKENIZER in files else _from_vocabulary(files, kind, config, model)
    if type(engine.model).__name__ != _ALGORITHMS.get(kind):
        kind = "plain"  # the file is another kind of tokenizer, to which the class's settings cannot apply
    config = msgspec.structs.replace(config, special={**_USUAL_TOKENS.get(kind, {}), **config.special})
    _set_splitting(engine, kind, config)
    _add_tokens(engine, config, size, model)
    _set_template(engine, kind, config, TOKENIZER in files, model)
    return engine.to_str()


def plain_fields(fields: Fields, tokenizer: Tokenizer, name: str) -> Fields:
    """A tokenizer_config.json for the class `name`, changed so that `transformers` takes tokenizer.json as it is."""
    kind = _CLASSES.get(name.removesuffix("Fast"), "plain")
    added = {token.content for token in tokenizer.engine.get_added_tokens_decoder().values()}
    usual = {f"{role}_token": token for role, token in _USUAL_TOKENS.get(kind, {}).items() if token in added}
    inputs = ["input_ids", *["token_type_ids"] * name.startswith(("Bert", "Electra")), "attention_mask"]
    return {
        **usual,
        "model_input_names": inputs,
        **{key: value for key, value in fields.items() if key not in ("add_bos_token", "add_eos_token", "max_len")},
        "tokenizer_class": "PreTrainedTokenizerFast",
        "truncation_side": "left" if tokenizer.keeps_end else "right",
        "split_special_tokens": tokenizer.splits_special,
    }


def lower_cased(definition: str) -> str:
    fields = json.loads(definition)
    steps = [{"type": "Lowercase"}, *filter(None, [fields.get("normalizer")])]
    return json.dumps(fields | {"normalizer": {"type": "Sequence", "normalizers": steps}})


def with_prefix_space(definition: str) -> str:
    """A byte-level tokenizer then reads a text's first word as it does a word after a space."""
    fields = json.loads(definition)
    splitter = fields.get("pre_tokenizer") or {}
    for step in splitter.get("pretokenizers", [splitter]):
        if step.get("type") == "ByteLevel":
            step["add_prefix_space"] = True
    return json.dumps(fields)


def _library() -> Any:
    return require("tokenizers", "pretrained")


def _from_file(definition: str, size: int) -> Any:
    """Without the added tokens that have no row in the model, such as the one for images in Gemma's text models."""
    engine = engine_of(definition)
    if max(engine.get_added_tokens_decoder(), default=0) < size:
        return engine
    fields = json.loads(engine.to_str())
    fields["added_tokens"] = [token for token in fields["added_tokens"] if token["id"] < size]
    return engine_of(json.dumps(fields))


def _from_vocabulary(files: Mapping[str, str], kind: str, config: TokenizerConfig, model: str) -> Any:
    library = _library()
    if _ALGORITHMS.get(kind) == "WordPiece" and WORD_PIECES in files:
        ids = {subword: number for number, subword in enumerate(files[WORD_PIECES].removesuffix("\n").split("\n"))}
        if (unknown := config.token("unk") or "[UNK]") not in ids:
            raise unusable(model, WORD_PIECES, f"it lacks the unk_token {unknown!r}")
        engine = library.Tokenizer(library.models.WordPiece(ids, unk_token=unknown))
        engine.decoder = library.decoders.WordPiece()
        return engine
    if kind in ("gpt2", "roberta", "qwen2") and files.keys() >= {BYTE_PAIRS, MERGES}:
        lines = [line for line in files[MERGES].split("\n") if line and not line.startswith("#version")]
        try:
            pairs = library.models.BPE(json.loads(files[BYTE_PAIRS]), [tuple(line.split(" ")) for line in lines])
        except Exception as problem:  # the library raises nothing narrower
            raise unusable(model, f"{BYTE_PAIRS} or {MERGES}", problem) from None
        engine = library.Tokenizer(pairs)
        engine.pre_tokenizer = library.pre_tokenizers.ByteLevel(add_prefix_space=False)
        engine.decoder = library.decoders.ByteLevel()
        return engine
    raise ConfigError(
        f"{model} has no {TOKENIZER}, nor a vocabulary that trainctl can read. To make one, load its tokenizer in "
        "`transformers`, and call save_pretrained(FOLDER) on that and on the model. Or give ids, with `source: npz`.",
        ("model",),
    )


def _set_splitting(engine: Any, kind: str, config: TokenizerConfig) -> None:
    library, spaced = _library(), config.add_prefix_space
    splitters = library.pre_tokenizers
    is_sequence = isinstance(engine.pre_tokenizer, splitters.Sequence)
    steps = list(engine.pre_tokenizer) if is_sequence else [engine.pre_tokenizer]
    byte_level = [step for step in steps if isinstance(step, splitters.ByteLevel)]
    if kind in ("bert", "mpnet"):
        engine.pre_tokenizer = splitters.BertPreTokenizer()
        engine.normalizer = library.normalizers.BertNormalizer(
            handle_chinese_chars=config.tokenize_chinese_chars,
            strip_accents=config.strip_accents,
            lowercase=config.do_lower_case,
        )
    elif kind in ("gpt2", "roberta"):
        for step in byte_level:
            step.add_prefix_space = bool(spaced)
    elif kind == "xlm-roberta":
        scheme = "never" if spaced is False else "always"
        engine.pre_tokenizer = splitters.Sequence(
            [splitters.WhitespaceSplit(), splitters.Metaspace(prepend_scheme=scheme)]
        )
    elif kind == "qwen2":
        words = splitters.Split(library.Regex(_QWEN_WORDS), "isolated")
        engine.normalizer = library.normalizers.NFC()
        engine.pre_tokenizer = splitters.Sequence([words, splitters.ByteLevel(bool(spaced), use_regex=False)])
    elif kind == "gemma":
        engine.normalizer, engine.pre_tokenizer = library.normalizers.Replace(" ", "▁"), None
    elif kind == "llama" and not byte_level:
        scheme = "never" if spaced is False else "always" if config.legacy else "first"
        engine.normalizer, engine.pre_tokenizer = None, splitters.Metaspace(prepend_scheme=scheme, split=False)


def _add_tokens(engine: Any, config: TokenizerConfig, size: int, model: str) -> None:
    """A token for which the model has no row is left out, and so is read as ordinary text."""
    special = {config.token(role): token for role, token in config.special.items()}
    present = {token.content: token for token in engine.get_added_tokens_decoder().values()}

    def add(token: _Token) -> None:
        flags = msgspec.structs.asdict(token) | {"special": token.special or token.content in special}
        flags["normalized"] = not flags["special"] if token.normalized is None else token.normalized
        # Each call takes time for all the added tokens, of which Gemma has thousands.
        if any(getattr(present.get(token.content), name, None) != flag for name, flag in flags.items()):
            present[token.content] = _library().AddedToken(**flags)
            engine.add_tokens([present[token.content]])

    for number, token in sorted(config.added_tokens_decoder.items()):
        # Flags come only from added_tokens_decoder, which states `normalized`, and win over tokenizer.json's.
        if number < size and (token.content not in present or token.normalized is not None):
            add(token)
        if number < size and (found := engine.token_to_id(token.content)) != number:
            problem = f"it gives the added token {token.content[:80]!r} the id {number}, and the vocabulary {found}"
            raise unusable(model, f"{TOKENIZER_CONFIG} or {ADDED_TOKENS}", problem)
    for content, named in special.items():
        if content not in present and (engine.token_to_id(content) is not None or engine.get_vocab_size() < size):
            add(named if isinstance(named, _Token) else _Token(named))


def _set_template(engine: Any, kind: str, config: TokenizerConfig, is_from_file: bool, model: str) -> None:
    """The special tokens around each text."""
    processors = _library().processors

    def marked(role: str) -> tuple[str, int]:
        token = config.token(role)
        if token is None or engine.token_to_id(token) is None:
            raise unusable(model, TOKENIZER_CONFIG, f"its {role}_token, {token!r}, is not in the vocabulary")
        return token, engine.token_to_id(token)

    if kind == "bert":
        engine.post_processor = processors.BertProcessing(marked("sep"), marked("cls"))
    elif kind in ("roberta", "mpnet"):
        spaced = bool(config.add_prefix_space)
        engine.post_processor = processors.RobertaProcessing(marked("sep"), marked("cls"), True, spaced)
    elif kind == "xlm-roberta":
        engine.post_processor = processors.RobertaProcessing(marked("eos"), marked("bos"))
    elif is_from_file:
        # Versions of `transformers` differ on which file wins.
        before, after = marks_of(engine)
        for name, marks in (("add_bos_token", before), ("add_eos_token", after)):
            if (wanted := getattr(config, name)) not in (None, bool(marks)):
                refuse(model, TOKENIZER_CONFIG, name, wanted, f", but its {TOKENIZER} says the opposite")
    else:
        start, end = [marked("bos")] if config.add_bos_token else [], [marked("eos")] if config.add_eos_token else []
        single = [*(token for token, _ in start), "$A", *(token for token, _ in end)]
        engine.post_processor = processors.TemplateProcessing(single=single, special_tokens=[*start, *end])
