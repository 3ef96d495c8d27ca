"""A checkpoint's `generation_config.json`: where an answer ends, and how its authors would sample it."""

from typing import Any

from llmc.base.errors import some, warn
from llmc.base.json_config import JsonConfig
from llmc.convert.followed import Followed

GENERATION_FILE = "generation_config.json"

# transformers' name for each default, its name in `generate`, and the values that it takes there.
_SAMPLING = [
    ("temperature", "temperature", lambda value: 0 <= value <= 100),
    ("top_p", "top_p", lambda value: 0 < value <= 1),
    ("min_p", "min_p", lambda value: 0 <= value <= 1),
    ("top_k", "top_k", lambda value: type(value) is int and 0 <= value < 1 << 31),
    ("repetition_penalty", "repetition_penalty", lambda value: 0 < value <= 100),
    ("max_new_tokens", "max_tokens", lambda value: type(value) is int and 0 < value <= 1 << 24),
]
# Settings that change what transformers generates and have no counterpart here, with the values that are off.
_NOT_APPLIED = {
    **dict.fromkeys(("num_beams", "typical_p", "guidance_scale", "encoder_repetition_penalty"), (1,)),
    **dict.fromkeys(
        ("no_repeat_ngram_size", "encoder_no_repeat_ngram_size", "min_length", "min_new_tokens"), (0,)
    ),
    **dict.fromkeys(("epsilon_cutoff", "eta_cutoff", "penalty_alpha", "top_h", "token_healing"), (0,)),
    **dict.fromkeys(("suppress_tokens", "begin_suppress_tokens", "bad_words_ids", "stop_strings"), ([],)),
    **dict.fromkeys(("sequence_bias", "force_words_ids", "watermarking_config", "dola_layers"), ([], {})),
    **dict.fromkeys(("forced_bos_token_id", "forced_eos_token_id", "exponential_decay_length_penalty"), ()),
}


def read_eos_ids(followed: Followed, config: JsonConfig) -> list[int]:
    for folder in followed.folders:
        generation = JsonConfig.read_optional(folder / GENERATION_FILE)
        if ids := generation.token_ids("eos_token_id"):
            followed.note(generation.where, eos_token_id=ids)
            return ids
    return config.token_ids("eos_token_id")


def read_sampling_defaults(followed: Followed) -> dict[str, Any]:
    """As keywords of `generate`. They are only defaults, so one that cannot be followed is named in a warning."""
    places = [folder / GENERATION_FILE for folder in followed.folders]
    places.append(followed.checkpoint / "config.json")  # older checkpoints keep them there
    files = [file for file in places if file.exists()]
    if not files:
        return {}
    generation, defaults = JsonConfig.read(files[0]), {}
    left_out = [key for key, off in _NOT_APPLIED.items() if generation.get(key) not in (None, *off)]
    for key, keyword, allowed in _SAMPLING:
        value = generation.get(key)
        if type(value) in (int, float) and allowed(value):
            defaults[keyword] = value
        elif value is not None:
            left_out.append(key)
    if generation.get("do_sample") is False:
        defaults["temperature"] = 0
    if left_out:
        warn(
            f"{files[0]} sets {some(left_out)}, which llmc does not apply. Answers may differ from transformers'."
        )
    followed.note(files[0], **defaults, **dict.fromkeys(left_out, "not applied"))
    return defaults
