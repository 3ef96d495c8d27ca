"""The `curl` commands of the manual, against a real server."""

import json
import re
import shlex
from pathlib import Path

from tests.support.adapters import write_adapter

PAGE = Path(__file__).parents[3] / "docs/serving.md"


def test_every_curl_example_is_answered(server, chat, repository, text_checkpoint):
    write_adapter(repository / "chat/1/adapters/sql", text_checkpoint)
    commands = re.findall(r"^\$ (curl .*)", PAGE.read_text().replace("\\\n", ""), re.MULTILINE)
    assert len(commands) >= 6
    for _, address, _, body in map(shlex.split, commands):
        route = address.removeprefix("127.0.0.1:8000/v2/")
        with server.open(route, json.loads(body)) as reply:
            text = reply.read().decode()
        assert '"model_name":"chat' in text and '"error"' not in text, text
