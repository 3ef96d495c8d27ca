"""Cutting what is too long for the context, without tokenising all of it."""

from llmc.text.tokenizer import Tokenizer, check_text
from llmc.text.vocabulary import Pair

_SHORT = 1 << 14  # characters that are quick to tokenise
_SEAM_TOKENS = 1024  # a cut through a long token may leave one for each of its characters
_FAR_END = 256  # characters that stay of the end that is cut, for the special tokens there


def character_limit(tokens: int) -> int:
    """No text is read past this, however few tokens it makes."""
    return max(16 * tokens, min(256 * tokens, 1 << 21), 1 << 18)


def excerpt(tokenizer: Tokenizer, text: str, tokens: int, keep_end: bool) -> str:
    """`text` if it may fit in `tokens`. Else a shorter text with the same first, or last, `tokens`."""
    if len(text) <= 8 * tokens + _SHORT:
        return text
    check_text(text)
    size, most, wanted = tokens + _SHORT, character_limit(tokens), tokens + _SEAM_TOKENS
    while size + _FAR_END < len(text):
        part = text[-size:] if keep_end else text[:size]
        if size == most or (found := len(tokenizer.encode(part))) >= wanted:
            return text[:_FAR_END] + part if keep_end else part + text[-_FAR_END:]
        size = min(most, int(1.25 * size * wanted / max(found, 1)))
    return text


def cut_pair(pair: Pair, tokens: int, keep_end: bool) -> Pair:
    """As tokenizers' `longest_first`: the shorter text stays whole if it takes at most half the room."""
    places = [[i for i, own in enumerate(pair.sides) if own == side] for side in (0, 1)]
    shorter, longer = sorted(places, key=len)
    room = max(0, tokens - pair.sides.count(None))
    share = min(len(shorter), room // 2)
    dropped: set[int] = set()
    for side, count in (shorter, share), (longer, room - share):
        dropped.update((side[::-1] if keep_end else side)[count:])
    kept = [i for i in range(len(pair.ids)) if i not in dropped]
    return Pair([pair.ids[i] for i in kept], [pair.types[i] for i in kept], [pair.sides[i] for i in kept])
