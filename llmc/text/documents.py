"""A file of sample text: JSON Lines with a document on each line, or else one document as it stands."""

from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path

from llmc.base.errors import LlmcError, errors_about, some
from llmc.base.files import read_text
from llmc.format.manifest import Manifest
from llmc.format.prompt_files import Line, read_prompts
from llmc.text.options import TextOptions
from llmc.text.prompts import Prompt, PromptReader

_JSON_LINES = (".jsonl", ".ndjson", ".json")
_CHAT_KEYWORDS = {"tools", "tool_choice", "chat_template_kwargs", "continue_final_message"}
_ANY_LENGTH = 1 << 30


def read_documents(path: Path, by_line: bool = False) -> dict[str, Line]:
    """By the names that messages call them. With `by_line`, each line of plain text is a document too."""
    path = path.expanduser()
    if by_line or path.suffix.lower() in _JSON_LINES:
        documents = {f"Line {line.number} of {path}": line for line in read_prompts(str(path))}
    else:
        text = read_text(path)
        documents = {str(path): Line(1, text)} if text.strip() else {}
    if not documents:
        raise LlmcError(f"{path} is empty. Give a file of text, or of JSON Lines.")
    for name, line in documents.items():
        if line.error:
            raise LlmcError(f"{name}: {line.error}")
    return documents


def whole_prompts(folder: Path, manifest: Manifest, documents: Mapping[str, Line]) -> list[Prompt]:
    """Each document as the engine in `folder` would read it, were its context long enough."""
    reader = PromptReader(folder, replace(manifest, max_seq_len=_ANY_LENGTH), _ANY_LENGTH)
    prompts = []
    for name, line in documents.items():
        with errors_about(name):
            if others := sorted(line.params.keys() - _CHAT_KEYWORDS):
                raise LlmcError(f"The text is only read, so {some(others)} cannot apply. Remove that.")
            prompts.append(reader.read(line.prompt, "hidden", options=TextOptions(**line.params)))
    return prompts
