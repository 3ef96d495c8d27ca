import pytest

from llmc.base.errors import LlmcWarning
from llmc.convert.tokenizer_config import read_tokenizer_config
from tests.support.tokenizers import write_json


def test_chat_template_sources_in_rising_priority(tmp_path):
    assert read_tokenizer_config(tmp_path).chat_template is None
    write_json(tmp_path / "chat_template.json", {"chat_template": "processor"})
    assert read_tokenizer_config(tmp_path).chat_template == "processor"
    named = [{"name": "tool_use", "template": "tools"}, {"name": "default", "template": "named"}]
    write_json(tmp_path / "tokenizer_config.json", {"chat_template": named})
    assert read_tokenizer_config(tmp_path).chat_template == "named"
    (tmp_path / "chat_template.jinja").write_text("own\nfile", "utf-16", newline="\r\n")
    assert read_tokenizer_config(tmp_path).chat_template == "own\nfile"


def test_unusable_chat_template_costs_only_chats(tmp_path):
    config = {"chat_template": [{"name": "rag", "template": "x"}], "eos_token": "</s>"}
    write_json(tmp_path / "tokenizer_config.json", config)
    with pytest.warns(LlmcWarning, match='named "default"'):
        found = read_tokenizer_config(tmp_path)
    assert (found.chat_template, found.special_tokens) == (None, {"eos_token": "</s>"})
