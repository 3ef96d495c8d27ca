"""The golden format: old files open, and damaged ones are refused."""

import json
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from llmc.convert.plan import plan
from llmc.format.options import BuildOptions
from llmc.golden.case import Case, Outputs
from llmc.golden.golden_file import Golden, Model, Source, checksum, encode
from llmc.golden.prompts import plan_tasks
from llmc.graphs.config import Config
from llmc.graphs.source import ShapesOnly
from llmc.text.prompts import PromptReader
from tests.golden.support import PROJECT, assert_passes
from tests.support.checkpoints import config, random_prompts
from tests.support.commands import llmc

VERSION_1 = Path(__file__).with_name("fixtures") / "version-1.golden"  # never record this one again
DATA = VERSION_1.read_bytes()


@pytest.fixture(scope="module")
def checked(tiny, built, tmp_path_factory):
    path = tmp_path_factory.mktemp("damaged") / "dossier é.golden"

    def check(data):
        path.write_bytes(data)
        return llmc("golden", "check", built(tiny("llama")), path)

    return check


def test_a_golden_of_version_1_still_passes(tiny, built):
    assert assert_passes(built(tiny("llama")), VERSION_1)["changed_tensors"] == []


@pytest.mark.parametrize(
    "data",
    [
        DATA.replace(b"\n", b"\r\n"),
        DATA.decode().encode("utf-8-sig"),
        DATA.decode().encode("utf-16"),
        json.dumps(json.loads(DATA), indent=4, sort_keys=True).encode(),
    ],
    ids=["crlf", "bom", "utf-16", "formatted"],
)
def test_a_golden_survives_version_control_and_editors(checked, data):
    assert checked(data).out == checked(DATA).out != ""


@pytest.mark.parametrize(
    ("data", "cause"),
    [
        (b"", "not valid JSON"),
        (DATA[: len(DATA) // 2], "not valid JSON"),
        (b"version https://git-lfs.github.com/spec/v1\n", "Git LFS pointer"),
        (b'{"model_type": "llama"}', "not an llmc golden"),
        (DATA.replace(b'"layers": 2', b'"layers": 3'), "checksum differs"),
        (DATA.replace(b'"format_version": 1', b'"format_version": 2'), "version 2, and llmc"),
        ((PROJECT / "persimmon.golden").read_bytes(), "its architecture is 'PersimmonForCausalLM'"),
        ((PROJECT / "smollm2-short.golden").read_bytes(), "its layers is 30"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_an_unusable_golden_is_refused(checked, data, cause):
    done = checked(data)
    assert (done.status, done.out) == (2, "") and cause in done.err


@given(st.integers(0, len(DATA) - 1), st.integers(1, 255))
def test_a_changed_byte_is_refused_or_changes_nothing(checked, place, flip):
    data = DATA[:place] + bytes([DATA[place] ^ flip]) + DATA[place + 1 :]
    status = checked(data).status
    assert status == 2 or (status == 0 and json.loads(data) == json.loads(DATA))


def _places(value, path=()):
    children = value.items() if isinstance(value, dict) else enumerate(value) if isinstance(value, list) else ()
    for key, child in list(children)[: 2 if path[-1:] in [("tensors",), ("prompt",), ("positions",)] else None]:
        yield (*path, key)
        yield from _places(child, (*path, key))


_REMOVED = object()
_ODD = [_REMOVED, None, True, -1, 0, 1, 3, 10**30, 1.5, "", "AAAA", "int4", "\x1b\ud800", [], [0], [[1]], {}, {"a": 1}]


@settings(max_examples=200)
@given(st.sampled_from(list(_places(json.loads(DATA)))), st.sampled_from(_ODD))
def test_a_mutated_golden_with_a_right_checksum_gives_a_verdict_or_an_error(checked, path, value):
    content = holder = json.loads(DATA)
    for key in path[:-1]:
        holder = holder[key]
    if value is _REMOVED:
        del holder[path[-1]]
    else:
        holder[path[-1]] = value
    done = checked(json.dumps({**content, "checksum": checksum(content)}).encode())
    assert {0: "Passed", 1: "First divergence", 2: "Error: "}[done.status] in done.out + done.err


@pytest.mark.parametrize("prompts", [None, 24])
def test_a_golden_of_an_8b_model_is_under_a_megabyte(tmp_path, prompts):
    """Widths do not change a golden's size, so this has only the depth, window and tensors of an 8B model."""
    values = config("LlamaForCausalLM", "llama", num_hidden_layers=36, max_position_embeddings=8192)
    shapes = ShapesOnly()
    manifest = plan("model", tmp_path, Config(values), shapes, BuildOptions("cpu")).manifest
    manifest = type(manifest)(**{**vars(manifest), "no_text": "none"})
    given_prompts = prompts and dict(enumerate(random_prompts(*[100] * prompts)))
    cases = []
    for task in plan_tasks(manifest, [4096], PromptReader(tmp_path, manifest, 8192), given_prompts, 8):
        taps, hidden = np.ones((37, len(task.positions), 8)), np.ones((len(task.prompt), 8))
        outputs = Outputs([100000] * task.new_tokens, taps, hidden, np.ones((task.new_tokens, 128)), np.ones(0))
        cases.append(Case.of([100000] * len(task.prompt), task.positions, outputs))
    golden = Golden(Model.of(manifest), Source.of(manifest), {}, dict.fromkeys(shapes.shapes, "0" * 8), cases)
    assert len(encode(golden)) < 1_000_000
