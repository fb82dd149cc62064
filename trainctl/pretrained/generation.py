"""generation_config.json: how a language model asks to be sampled."""

from typing import Annotated

import msgspec

from trainctl.core.settings.base import Natural, NonNegative, Positive
from trainctl.pretrained.fields import Allowed, Fields, names, read_fields

Share = Annotated[float, msgspec.Meta(ge=0, le=1)]
Phrase = Annotated[tuple[Natural, ...], msgspec.Meta(min_length=1)]


class Generation(msgspec.Struct, frozen=True, omit_defaults=True):
    """Fields have the names that `transformers` gives them. The defaults change nothing."""

    do_sample: bool | None = None  # if unset, a text is sampled and an answer is not
    temperature: NonNegative = 1.0
    top_k: Natural = 0
    top_p: Share = 1.0
    min_p: Share = 0.0
    repetition_penalty: Positive = 1.0
    no_repeat_ngram_size: Natural = 0
    suppress_tokens: tuple[Natural, ...] = ()
    begin_suppress_tokens: tuple[Natural, ...] = ()
    bad_words_ids: tuple[Phrase, ...] = ()
    min_length: Natural = 0  # with the prompt, as is max_length
    min_new_tokens: Natural | None = None
    max_length: Natural | None = None
    max_new_tokens: Natural | None = None


_ALLOWED: Allowed = {
    "num_beams": (1,), "num_beam_groups": (1,), "diversity_penalty": (0,), "penalty_alpha": (0,), "typical_p": (1,),
    "epsilon_cutoff": (0,), "eta_cutoff": (0,), "encoder_repetition_penalty": (1,), "guidance_scale": (1,),
    "encoder_no_repeat_ngram_size": (0,), "token_healing": (False,), "use_mtp": (False,),
}  # fmt: skip
_NOT_IMPLEMENTED = names("""
    forced_bos_token_id forced_eos_token_id exponential_decay_length_penalty sequence_bias stop_strings top_h
    force_words_ids constraints dola_layers watermarking_config
""")
# For beam search, speed, or what the library's call returns. The tokenizer takes the start and end tokens.
_HARMLESS = names("""
    bos_token_id eos_token_id pad_token_id decoder_start_token_id early_stopping length_penalty num_return_sequences
    use_cache cache_implementation cache_config max_cache_len max_time low_memory prefill_chunk_size compile_config
    disable_compile continuous_batching_config renormalize_logits remove_invalid_values output_attentions
    output_hidden_states output_scores output_logits return_dict_in_generate return_legacy_cache is_assistant
    num_assistant_tokens num_assistant_tokens_schedule assistant_confidence_threshold assistant_early_exit
    assistant_lookbehind target_lookbehind prompt_lookup_num_tokens max_matching_ngram_size _from_model_config
    transformers_version
""")
# Older models have these in config.json.
GENERATION_FIELDS = frozenset({*Generation.__struct_fields__, *_ALLOWED, *_NOT_IMPLEMENTED, *_HARMLESS})


def read_generation(fields: Fields, model: str, file: str) -> Generation:
    return read_fields(fields, Generation, _HARMLESS, _ALLOWED, model, file)
