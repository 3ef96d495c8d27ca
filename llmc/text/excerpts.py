"""Cutting what is too long for the context, without tokenising all of it."""

from llmc.text.tokenizer import Tokenizer, check_text
from llmc.text.vocabulary import Pair

_CHUNK = 1 << 14  # characters
_SEAM_TOKENS = 8  # more than cutting a text in two can add to its tokens
_FAR_END = 256  # characters that stay of the end that is cut, for the special tokens there


def character_limit(tokens: int) -> int:
    """No text is read past this, however few tokens it makes."""
    return max(256 * tokens, 1 << 18)


def excerpt(tokenizer: Tokenizer, text: str, tokens: int, keep_end: bool) -> str:
    """`text` itself if it may fit in `tokens`. Else a shorter text with the same first, or last, `tokens`."""
    if len(text) <= 8 * tokens + _CHUNK:
        return text
    check_text(text)
    read = found = 0
    while found <= tokens + _SEAM_TOKENS and read < character_limit(tokens):
        if read + _CHUNK + _FAR_END >= len(text):
            return text
        start = len(text) - read - _CHUNK if keep_end else read
        found += max(0, len(tokenizer.encode(text[start : start + _CHUNK])) - _SEAM_TOKENS)
        read += _CHUNK
    return text[:_FAR_END] + text[-read:] if keep_end else text[:read] + text[-_FAR_END:]


def cut_pair(pair: Pair, tokens: int, keep_end: bool) -> Pair:
    """As the `longest_first` of tokenizers: the shorter text stays whole if it takes at most half of the room."""
    places = [[i for i, own in enumerate(pair.sides) if own == side] for side in (0, 1)]
    shorter, longer = sorted(places, key=len)
    room = max(0, tokens - pair.sides.count(None))
    share = min(len(shorter), room // 2)
    dropped: set[int] = set()
    for side, count in (shorter, share), (longer, room - share):
        dropped.update((side[::-1] if keep_end else side)[count:])
    kept = [i for i in range(len(pair.ids)) if i not in dropped]
    return Pair([pair.ids[i] for i in kept], [pair.types[i] for i in kept], [pair.sides[i] for i in kept])
