import pytest

from llmc.base.errors import LlmcWarning
from llmc.convert.tokenizer_config import read_tokenizer_config
from tests.support.tokenizers import write_json


def test_chat_template_sources_in_rising_priority(tmp_path):
    assert read_tokenizer_config(tmp_path).chat_templates == {}
    write_json(tmp_path / "chat_template.json", {"chat_template": "processor"})
    assert read_tokenizer_config(tmp_path).chat_templates == {"default": "processor"}
    named = [{"name": "tool_use", "template": "tools"}, {"name": "default", "template": "named"}]
    write_json(tmp_path / "tokenizer_config.json", {"chat_template": named})
    assert read_tokenizer_config(tmp_path).chat_templates == {"default": "named", "tool_use": "tools"}
    (tmp_path / "chat_template.jinja").write_text("own\nfile", "utf-16", newline="\r\n")
    (tmp_path / "additional_chat_templates").mkdir()
    (tmp_path / "additional_chat_templates/rag.jinja").write_text("documents")
    assert read_tokenizer_config(tmp_path).chat_templates == {"default": "own\nfile", "rag": "documents"}


def test_unusable_chat_template_costs_only_chats(tmp_path):
    write_json(
        tmp_path / "tokenizer_config.json", {"chat_template": [{"name": "rag"}], "eos_token": "</s>"}
    )
    with pytest.warns(LlmcWarning, match="list of named templates"):
        found = read_tokenizer_config(tmp_path)
    assert (found.chat_templates, found.special_tokens) == ({}, {"eos_token": "</s>"})
