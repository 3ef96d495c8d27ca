import random

import pytest
import tokenizers
from sentencepiece import SentencePieceProcessor

from llmc.base.errors import LlmcError
from llmc.text.stream import TextStream
from tests.support.tokenizers import exported, random_text, sentencepiece_model, write_tokenizer

EOS = 2


@pytest.fixture(scope="module", params=["byte-level", "byte-fallback", "metaspace", "bpe", "unigram"])
def pair(request, tmp_path_factory):
    """Our tokenizer, and the `decode` of the library that made it."""
    source = write_tokenizer(tmp_path_factory.mktemp("stream"), request.param)
    if request.param in ("bpe", "unigram"):
        library = SentencePieceProcessor(model_proto=sentencepiece_model(request.param))
    else:
        library = tokenizers.Tokenizer.from_file(str(source / "tokenizer.json"))
    return exported(source, source / "out"), library.decode


@pytest.fixture(scope="module")
def tokenizer(tmp_path_factory):
    source = write_tokenizer(tmp_path_factory.mktemp("stream"))
    return exported(source, source / "out")


def pieces(stream, ids):
    return [*map(stream.push, ids), stream.finish()]


def test_pieces_continue_the_prompt(pair):
    (tokenizer, decode), rng = pair, random.Random(0)
    for _ in range(300):
        ids = tokenizer.encode(random_text(rng) + random_text(rng))
        whole, cut = decode(ids), rng.randrange(len(ids) + 1)
        while "\ufffd" in decode(ids[:cut]):
            cut -= 1
        prompt, new = ids[:cut], ids[cut:]
        for _ in range(rng.randrange(3)):
            new.insert(rng.randrange(len(new) + 1), rng.choice([EOS, 9999]))
        assert decode(prompt) + "".join(pieces(TextStream(tokenizer, prompt), new)) == whole


def test_pieces_of_any_ids_join_to_the_decoded_text(pair):
    (tokenizer, _), rng = pair, random.Random(1)
    for _ in range(300):
        ids = rng.choices(range(350), k=20)
        assert "".join(pieces(TextStream(tokenizer, []), ids)) == tokenizer.decode(ids)


def test_text_ends_before_the_first_stop_string(pair):
    (tokenizer, decode), rng = pair, random.Random(2)
    for _ in range(300):
        ids = tokenizer.encode("the " + random_text(rng) + " fox")
        whole = decode(ids)
        starts = rng.choices(range(len(whole)), k=2)
        stops = [whole[start : start + rng.randint(1, 6)] + rng.choice(["", "o"]) for start in starts]
        if any(a != b and a in b for a in stops for b in stops):
            continue  # which one counts then depends on where tokens end; see the next test
        found = [whole.index(stop) for stop in stops if stop in whole]
        stream = TextStream(tokenizer, [], stops)
        assert "".join(pieces(stream, ids)) == whole[: min(found, default=None)]
        assert stream.stopped == bool(found)


def test_earliest_start_wins_within_a_token(tokenizer):
    stream = TextStream(tokenizer, [], ["ui", "quick"])
    assert "".join(pieces(stream, tokenizer.encode("the quick fox"))) == "the "


def test_only_what_may_become_a_stop_string_is_held(tokenizer):
    stream = TextStream(tokenizer, tokenizer.encode("the"), ["fox dogs", "the fox"])
    assert pieces(stream, tokenizer.encode(" fox jumps fox")[1:]) == [" ", "fox jumps", " ", "fox"]
    assert not stream.stopped


def test_stop_strings_count_only_where_they_may(tokenizer):
    stream = TextStream(tokenizer, [], ["fox", "fox jumps over"])
    _, fox, jumps = tokenizer.encode(" fox jumps")
    assert [stream.push(fox, may_stop=False), stream.push(jumps), stream.push(fox)] == [
        " ",
        "",
        "fox jumps ",
    ]
    assert stream.stopped


def test_character_that_the_prompt_began_is_emitted_whole(tokenizer):
    ids = tokenizer.encode("🦊")
    assert pieces(TextStream(tokenizer, ids[:-2]), ids[-2:]) == ["", "🦊", ""]
    assert pieces(TextStream(tokenizer, []), ids[1:3]) == ["", "", "\ufffd"]


@pytest.mark.parametrize(
    ("stop", "expected"),
    [("</s>", "the fox"), ("x</s> j", "the fo"), ("s>", None), ("</s>!", None), ("<s>", None)],
)
def test_special_token_matches_its_whole_name_in_a_stop_string(tokenizer, stop, expected):
    stream = TextStream(tokenizer, [], [stop])
    assert "".join(pieces(stream, tokenizer.encode("the fox</s> jumps")[1:])) == (
        expected or "the fox jumps"
    )
    assert stream.stopped == bool(expected)


def test_empty_stop_string_is_refused(tokenizer):
    with pytest.raises(LlmcError, match="empty"):
        TextStream(tokenizer, [], [""])
