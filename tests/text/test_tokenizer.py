import random
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import tokenizers

from llmc.base.errors import LlmcError
from llmc.text.tokenizer import SETTINGS_FILE, load_tokenizer
from tests.support.tokenizers import (
    CHAT,
    exported,
    random_text,
    smollm2_folder,
    write_json,
    write_tokenizer,
)


@pytest.fixture(scope="module", params=["byte-level", "bpe"])
def tokenizer(request, tmp_path_factory):
    folder = tmp_path_factory.mktemp("tokenizer")
    return exported(write_tokenizer(folder, request.param), folder / "out")


def test_any_ids_decode_as_in_the_library(tmp_path):
    source = smollm2_folder()
    ours, theirs = (
        exported(source, tmp_path),
        tokenizers.Tokenizer.from_file(str(source / "tokenizer.json")),
    )
    rng = random.Random(0)
    for _ in range(500):
        ids = [rng.randrange(rng.choice([300, 50_000])) for _ in range(12)]
        assert ours.decode(ids) == theirs.decode(ids)


def test_unknown_ids_give_no_text(tokenizer):
    ids = np.array([-1, 5000, *tokenizer.encode("hello world"), 1 << 40])
    assert tokenizer.decode(ids) == "hello world"
    assert tokenizer.token_text(5000) == ""


def test_token_text_keeps_spaces_and_names_special_tokens(tokenizer):
    assert "".join(map(tokenizer.token_text, tokenizer.encode("the fox</s>"))).endswith("the fox</s>")


def test_lone_surrogate_is_refused(tokenizer):
    with pytest.raises(LlmcError, match=r"U\+D83E, at character 2"):
        tokenizer.encode("a \ud83e")
    with pytest.raises(LlmcError, match="surrogate"):
        tokenizer.encode_chat([{"role": "user", "content": "\ud83e"}])


def test_threads_get_their_own_results(tokenizer):
    def work(seed):
        text = random_text(random.Random(seed))
        return tokenizer.decode(tokenizer.encode_chat([*CHAT, {"role": "user", "content": text}]))

    with ThreadPoolExecutor(8) as pool:
        assert list(pool.map(work, range(200))) == [work(seed) for seed in range(200)]


def test_long_text_lets_other_threads_run(tokenizer):
    turns = 0
    with ThreadPoolExecutor(1) as pool:
        encoding = pool.submit(tokenizer.encode, "the quick brown fox " * 30_000)
        while not encoding.done():
            time.sleep(0.0005)
            turns += 1
    assert turns > 5


def test_damaged_settings_are_named(tmp_path):
    write_json(tmp_path / SETTINGS_FILE, {"sentencepiece": [1]})
    with pytest.raises(LlmcError, match=f"{SETTINGS_FILE} is damaged"):
        load_tokenizer(tmp_path)


def test_failure_of_the_library_is_not_called_damage(tmp_path, monkeypatch):
    exported(write_tokenizer(tmp_path), tmp_path / "out")
    monkeypatch.delattr(tokenizers.Tokenizer, "encode_batch_fast")
    with pytest.raises(LlmcError, match=f"^tokenizers {tokenizers.__version__} cannot use") as caught:
        load_tokenizer(tmp_path / "out")
    assert "damaged" not in str(caught.value)
