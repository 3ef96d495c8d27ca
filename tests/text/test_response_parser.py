import random

import pytest
from transformers.utils.chat_parsing import parse_response

from llmc.base.errors import LlmcError
from llmc.text.options import TextOptions
from llmc.text.response_parser import ResponseParser
from llmc.text.response_template import read_template
from llmc.text.styles import FAMILIES, Style

TYPES = {"city": "string", "days": "integer", "hot": "boolean", "mm": "number"}
PARAMETERS = {"properties": {name: {"type": kind} for name, kind in TYPES.items()}}
TOOLS = [{"type": "function", "function": {"name": "rain", "parameters": PARAMETERS}}]
OSLO = {"name": "rain", "arguments": {"city": "Oslo"}}
BOTH = [OSLO, {"name": "rain", "arguments": {}}]
THINK = {"open": "<think>", "close": "</think>"}
NAMED = {"type": "function", "function": {"name": "{name}", "arguments": "{content}"}}


def parse(fields, pieces, prefix=""):
    parser = ResponseParser(fields, TextOptions(tools=TOOLS).callable_tools(), prefix)
    taken = []
    for piece in pieces:
        parser.feed(piece)
        taken.append(parser.take())
    parser.finish()
    texts, thoughts, calls = zip(*taken, parser.take(), strict=True)
    return "".join(texts), "".join(thoughts), [call for some in calls for call in some]


def parse_any_split(fields, text, prefix=""):
    whole, rng = parse(fields, [text], prefix), random.Random(0)
    assert parse(fields, text, prefix) == whole, text
    for _ in range(3):
        cuts = sorted(rng.choices(range(len(text) + 1), k=4))
        assert (
            parse(fields, [text[a:b] for a, b in zip([0, *cuts], [*cuts, None], strict=True)], prefix)
            == whole
        ), text
    return whole


def fields_of(family):
    return read_template(
        {"fields": {"content": {}, "reasoning": THINK, "tool_calls": FAMILIES[family].calls}}
    )[0]


@pytest.mark.parametrize(
    ("family", "text", "expected"),
    [
        (
            "hermes",
            '<think>\nHm.\n</think>\n\nOne <b>.\n<tool_call>\n{"name": "rain", "arguments": {"city": "Oslo"}}\n'
            '</tool_call>\n<tool_call>{"name": "rain"}</tool_call>',
            ("One <b>.", "Hm.", BOTH),
        ),
        (
            "hermes",
            '<tool_call>{"name": "rain", "arguments": {"city": "\\"</tool_call>"}}</tool_call>',
            ("", "", [{"name": "rain", "arguments": {"city": '"</tool_call>'}}]),
        ),
        ("hermes", 'So <tool_call>{"name": "rain", "argu', None),
        ("hermes", "<tool_call>[1]</tool_call> and <tool", None),
        (
            "qwen-xml",
            "<tool_call>\n<function=rain>\n<parameter=city>\nOslo\n</parameter>\n</function>\n</tool_call>",
            ("", "", [OSLO]),
        ),
        ("llama3", ' {"name": "rain", "parameters": {"city": "Oslo"}}; {"name": "rain"}', ("", "", BOTH)),
        ("llama3", '<|python_tag|>{"name": "rain", "parameters": {"city": "Oslo"}}', ("", "", [OSLO])),
        ("llama3", '{"name": "Ada"}', None),
        ("llama3", 'Write {"name": "rain", "parameters": {}}', None),
        (
            "mistral",
            '[TOOL_CALLS] [{"name": "rain", "arguments": {"city": "Oslo"}}, {"name": "rain"}]',
            ("", "", BOTH),
        ),
        ("granite", '<|tool_call|>[{"name": "rain", "arguments": {"city": "Oslo"}}]', ("", "", [OSLO])),
        (
            "granite",
            '<|tool_call|>[{"name": "rain", "arguments": {"city": "Oslo"}}]<|/tool_call|>',
            ("", "", [OSLO]),
        ),
        (
            "mistral-args",
            'So.[TOOL_CALLS]rain[ARGS]{"city": "Oslo"}[TOOL_CALLS]rain[ARGS]{}',
            ("So.", "", BOTH),
        ),
        (
            "internlm2",
            'So.<|action_start|><|plugin|>\n{"name": "rain", "parameters": {"city": "Oslo"}}<|action_end|>',
            ("So.", "", [OSLO]),
        ),
    ],
)
def test_families(family, text, expected):
    assert parse_any_split(fields_of(family), text) == (expected or (text, "", []))


@pytest.mark.parametrize(
    ("calls", "written"),
    [
        ({"content": "json", "transform": NAMED}, '{"city": "3", "days": "3"}'),
        (
            {
                "content": "json",
                "content_args": {"unquoted_keys": True, "string_delims": [["«", "»"]]},
                "transform": NAMED,
            },
            '{city:«a, b: "c"»,days:2}',
        ),
        (
            {
                "content": "xml-inline",
                "content_args": {
                    "tag_pattern": r"<(?P<key>\w+)>(?P<value>.*?)</>",
                    "merge_duplicates": True,
                },
                "transform": NAMED,
            },
            "<city>3</><days>1</><days>2</><hot>True</>",
        ),
        (
            {"content": "json", "transform": NAMED},
            '{"days": ["true", "3.0", "1e3", "2.5", "NaN"], "mm": "NaN"}',
        ),
        ({"content": "kv-lines", "transform": NAMED}, "city: Oslo\n\ndays: 4"),
        (
            {
                "open_pattern": r"\s*<call \w+>",
                "content": "python-call-list",
                "repeats": False,
                "transform_each": True,
                "transform": {"function": {"name": "{name}", "arguments": "{arguments}"}},
            },
            "[rain(city='Oslo', hot=true), a.b-c(x=[1, {'y': None}])]",
        ),
    ],
)
@pytest.mark.parametrize("opened", ["", "<think>\n", "<think></think>"])
def test_response_templates_read_as_in_transformers(calls, written, opened):
    calls = {"open_pattern": r"\s*<call (?P<name>\w+)>", "close": "</call>", "repeats": True} | calls
    template = {"start_anchor": "[bot]", "fields": {"thinking": THINK, "tool_calls": calls, "content": {}}}
    prompt = f"[bot]<think>earlier[user]Hi[bot]{opened}"
    text = ("Hm. </think>" if opened.endswith("\n") else "") + f" Wait.\n<call rain>{written}</call>"
    expected = parse_response(text, template, prefix=prompt, tools=TOOLS)
    style = Style(*read_template(template))
    found = parse_any_split(style.fields, text, style.prefix(prompt, False))
    functions = [call["function"] for call in expected["tool_calls"]]
    assert found == (expected["content"], expected.get("thinking", ""), functions)


@pytest.mark.parametrize("family", [*FAMILIES, None])
def test_any_split_of_any_text_parses_alike(family):
    odd = {"open_pattern": "ab(cde)?|b|\\n(?=<th)", "close_pattern": "a$|e+"}
    fields = fields_of(family) if family else read_template({"fields": {"content": {}, "thinking": odd}})[0]
    marks = [
        "<tool_call>",
        "</tool_call>",
        "<function=f>",
        "[TOOL_CALLS]",
        "f[ARGS]",
        "<|python_tag|>",
        "<|plugin|>",
    ]
    parts = [*marks, "<|action_start|>", "<|action_end|>", *THINK.values(), '{"name": "rain"}', *'"{ \n<']
    rng = random.Random(0)
    for _ in range(100):
        parse_any_split(fields, "".join(rng.choices(parts if family else [*"abcde\n", "cd", "<th"], k=8)))


def test_text_is_not_held_longer_than_it_must():
    parser = ResponseParser(fields_of("hermes"), [])
    parser.feed("<think>So")
    assert parser.take() == ("", "So", [])
    parser.feed("</think>It is <to")
    assert parser.take() == ("It is", "", [])


def test_unknown_template_is_refused_by_name():
    with pytest.raises(LlmcError, match=r"response_template.*'yaml'"):
        read_template({"fields": {"content": {"content": "yaml"}}})
