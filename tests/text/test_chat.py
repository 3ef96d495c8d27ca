import pytest
from transformers import AutoTokenizer

from llmc.base.errors import LlmcError
from llmc.text import template_budget
from llmc.text.chat import ChatTemplate
from tests.support.tokenizers import CHAT, NAMED, TEMPLATE, write_tokenizer

CALL = {"function": {"name": "find", "arguments": {"z": "<é>", "a": [1, None]}}}
MESSAGES = [*CHAT, {"role": "assistant", "content": None, "tool_calls": [CALL]}]
GROW = "{% set ns = namespace(v='ab') %}{% for _ in range(99) %}STEP{% endfor %}{{ ns.v }}"
BIG = "{% set big = 'a' * 500000 %}"


@pytest.fixture(scope="module")
def reference(tmp_path_factory):
    return AutoTokenizer.from_pretrained(write_tokenizer(tmp_path_factory.mktemp("chat")))


@pytest.mark.parametrize(
    "source",
    [
        "{{ messages | tojson }}{{ messages[-1].tool_calls | tojson(indent=4) }}",
        "{% for m in messages %}\n  {% if loop.first %}{% continue %}{% endif %}\n{{ m }}{% break %}{% endfor %}\n",
        "{% for m in messages %}{% generation %}{{ m.role ~ loop.revindex }}{% endgeneration %}{% endfor %}",
        "{{ strftime_now('%Y') }}{{ bos_token + eos_token }}{{ tools is none }}{{ pad_token is defined }}",
        "{% set ns = namespace(n=[]) %}{% for m in messages[::-1] if m.content %}"
        "{% set ns.n = ns.n + [m.content.strip().replace('o', '0')] %}{% endfor %}{{ ns.n | join(', ') }}",
        "{% macro show(x) %}{% for k, v in x | items %}{{ '%s=%s' % (k, v) }}{% endfor %}{% endmacro %}"
        "{% set text %}{{ show(messages[0]) }}{% endset %}{{ text | upper | indent(2, true) }}",
        "{{ messages | selectattr('role', 'equalto', 'user') | map(attribute='content') | join('-') }}"
        "{{ '{}: {}'.format(2 ** 3, '=' * 3) }}{{ 7 % 2 }}{{ ' '.join(messages | map(attribute='role')) }}",
        "{% for x in [[1, [2]], 3] recursive %}{{ loop(x) if x is iterable else x }}{% endfor %}"
        "{% set a, b = 1, 2 %}{% filter trim %} {{ dict(a=a, b=b) }} {% endfilter %}"
        "{{ nothing | default('-') }}",
    ],
)
def test_renders_as_transformers_does(reference, source):
    expected = reference.apply_chat_template(MESSAGES, chat_template=source, tokenize=False)
    assert ChatTemplate(source, NAMED).render(MESSAGES, False) == expected


def test_long_chat_is_within_the_limits(reference):
    chat = [{"role": "user", "content": "word " * 400}] * 2000
    expected = reference.apply_chat_template(chat, tokenize=False, add_generation_prompt=True)
    assert ChatTemplate(TEMPLATE, NAMED).render(chat, True) == expected


@pytest.mark.parametrize(
    ("source", "cause"),
    [
        (None, "no chat template"),
        ("a\n{% if %}", "line 2"),
        ("{{ raise_exception('Roles must alternate') }}", "refuses these messages: Roles must alternate"),
        ("{{ messages.__class__.__mro__ }}", "unsafe"),
        ("{{ messages.append(1) }}", "unsafe"),
        ("{% include 'other' %}", "no loader"),
        ("{{ 'a'.ljust(10 ** 9) }}", "unsafe"),
        ("{{ 'a' | center(10 ** 9) }}", "No filter"),
        ("{% macro f() %}{{ f() }}{% endmacro %}{{ f() }}", "RecursionError"),
        pytest.param("a" * 300_000, "over the limit", id="long"),
    ],
)
def test_bad_template_names_the_cause(source, cause):
    with pytest.raises(LlmcError, match=cause):
        ChatTemplate(source, NAMED).render(CHAT, True)


@pytest.mark.parametrize(
    "source",
    [
        "{{ 'a' * 10 ** 12 }}",
        "{{ 10 ** 12 * [0] }}",
        "{{ 9 ** (9 ** 12) }}",
        "{{ '%999999999999s' % 1 }}",
        "{{ '%*s' | format(10 ** 12, 1) }}",
        "{{ '{:{}}'.format(1, 10 ** 12) }}",
        "{{ 'a' | indent(10 ** 12) }}",
        "{{ messages | tojson(indent=10 ** 12) }}",
        BIG + "{{ big.replace('a', big) }}",
        BIG + "{{ big | replace(new=big, old='') }}",
        BIG + "{{ big.join(big) }}",
        BIG + "{{ big[:5000] | map('upper') | join(big) }}",
        BIG + "{% for _ in range(99999) %}{{ big }}{% endfor %}",
        GROW.replace("STEP", "{% set ns.v = ns.v ~ ns.v %}"),
        GROW.replace("STEP", "{% set ns.v = ns.v + ns.v %}"),
        GROW.replace("STEP", "{% set ns.v = [ns.v, ns.v] %}"),
        GROW.replace("STEP", "{% set ns.v = (ns.v | int + 2) * (ns.v | int + 2) %}"),
        GROW.replace("STEP", "{% set v %}{{ ns.v }}{{ ns.v }}{% endset %}{% set ns.v = v %}"),
    ],
)
def test_memory_is_bounded(source):
    with pytest.raises(LlmcError, match="far more memory"):
        ChatTemplate(source, NAMED).render(CHAT, True)


def test_time_is_bounded(monkeypatch):
    monkeypatch.setattr(template_budget, "MAX_SECONDS", 0.05)
    source = "{% set r = range(99999) %}{% for a in r %}{% for b in r if false %}{% endfor %}{% endfor %}"
    with pytest.raises(LlmcError, match="ran for more than"):
        ChatTemplate(source, NAMED).render(CHAT, True)


@pytest.mark.parametrize(
    ("messages", "cause"),
    [
        ([], "one or more messages"),
        ("hello", "one or more messages"),
        ([*CHAT, "hello"], 'Message 2 needs a "role"'),
        ([{"content": "hello"}], 'Message 0 needs a "role"'),
        ([{"role": "user"}], '"content", not None'),
        ([{"role": "user", "content": 3}], '"content", not 3'),
        ([{"role": "user", "content": [{"type": "text"}]}], "messages have the form"),
        ([{"role": "user", "content": "a", "extra": object()}], "only what JSON can"),
    ],
)
def test_malformed_messages(messages, cause):
    with pytest.raises(LlmcError, match=cause):
        ChatTemplate(TEMPLATE, NAMED).render(messages, True)
