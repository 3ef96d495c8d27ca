"""The Jinja dialect of chat templates, in a sandbox that also limits time and memory.

Jinja's own sandbox only keeps a template away from Python's internals. Here every loop turn, call and new
value is also charged to a budget, and what can grow a value manyfold in one step is charged beforehand.
"""

import json
from collections.abc import Callable, Iterable, Iterator
from contextvars import ContextVar
from datetime import datetime
from functools import wraps
from typing import Any, ClassVar, NoReturn

from jinja2 import nodes
from jinja2.ext import Extension, loopcontrols
from jinja2.parser import Parser
from jinja2.runtime import Context
from jinja2.sandbox import ImmutableSandboxedEnvironment
from jinja2.utils import Namespace
from jinja2.visitor import NodeTransformer

from llmc.base.errors import LlmcError
from llmc.text.template_budget import Budget

MAX_TEMPLATE_CHARACTERS = 256 << 10
# Each makes a value of any size from a small argument, and chat templates have no use for it.
_REMOVED_FILTERS = {"batch", "center", "pprint", "round", "slice", "urlize", "wordwrap"}
_REMOVED_METHODS = {"center", "expandtabs", "format_map", "ljust", "rjust", "to_bytes", "translate", "zfill"}

_budget: ContextVar[Budget] = ContextVar("budget")


class BoundedTemplate:
    def __init__(self, source: str):
        if len(source) > MAX_TEMPLATE_CHARACTERS:
            raise LlmcError(
                f"The model's chat template is over the limit of {MAX_TEMPLATE_CHARACTERS:,} characters. "
                "Pass the prompt as text."
            )
        _budget.set(Budget({}))  # Jinja evaluates constant expressions as it compiles
        sandbox = _Sandbox()
        self._template = sandbox.from_string(_Meter().visit(sandbox.parse(source)).set_environment(sandbox))

    def render(self, variables: dict[str, Any]) -> str:
        _budget.set(Budget(variables))
        return self._template.render(variables)


class _Sandbox(ImmutableSandboxedEnvironment):
    intercepted_binops = frozenset({"+", "*", "**", "%"})

    def __init__(self) -> None:
        super().__init__(
            trim_blocks=True, lstrip_blocks=True, optimized=False, extensions=[_GenerationTag, loopcontrols]
        )
        filters = self.filters | {"tojson": _tojson}
        self.filters = {name: _metered(name, filters[name]) for name in filters.keys() - _REMOVED_FILTERS}
        self.filters |= {"_value": lambda value: _budget.get().charge(value), "_turns": _turns}
        self.globals = {
            "range": self.globals["range"],
            "dict": lambda *args, **kwargs: dict(*args, **kwargs),
            "namespace": _Namespace,
            "raise_exception": _raise_exception,
            "strftime_now": _strftime_now,
        }

    def is_safe_attribute(self, obj: Any, attr: str, value: Any) -> bool:
        removed = attr in _REMOVED_METHODS and callable(value)
        return not removed and super().is_safe_attribute(obj, attr, value)

    def call(self, context: Context, function: Any, /, *args: Any, **kwargs: Any) -> Any:
        method = getattr(function, "__wrapped__", function)  # the sandbox wraps str.format
        if isinstance(owner := getattr(method, "__self__", None), str | bytes):
            args = tuple(list(arg) if isinstance(arg, Iterator) else arg for arg in args)
            named = {key: value for key, value in kwargs.items() if not key.endswith("_vars")}  # Jinja's own
            _budget.get().foresee(method.__name__, owner, [*args, *named.values()])
        return _budget.get().charge(super().call(context, function, *args, **kwargs))

    def call_binop(self, context: Context, operator: str, left: Any, right: Any) -> Any:
        _budget.get().foresee(operator, left, [right])
        return _budget.get().charge(super().call_binop(context, operator, left, right))

    @staticmethod
    def concat(parts: Iterable[str]) -> str:
        return "".join(_budget.get().charge(list(parts)))


class _Meter(NodeTransformer):
    """Routes loops, and the values that the sandbox has no hook for, through the budget."""

    def generic_visit(self, node: nodes.Node, *args: Any, **kwargs: Any) -> nodes.Node:
        super().generic_visit(node)
        if isinstance(node, nodes.For):
            node.iter = _through("_turns", node.iter)
        elif isinstance(node, nodes.Output | nodes.Concat):
            node.nodes = [_through("_value", part) for part in node.nodes]
        if isinstance(node, nodes.Concat | nodes.List | nodes.Dict | nodes.Tuple | nodes.Getitem):
            looks_up = isinstance(node, nodes.Getitem) and not isinstance(node.arg, nodes.Slice)
            if not looks_up and getattr(node, "ctx", "load") == "load":
                return _through("_value", node)
        return node


class _GenerationTag(Extension):
    """`{% generation %}` marks the assistant's text for training. Here it only renders its body."""

    tags: ClassVar[set[str]] = {"generation"}  # type: ignore[misc]

    def parse(self, parser: Parser) -> nodes.Node:
        line = next(parser.stream).lineno
        return nodes.Scope(parser.parse_statements(("name:endgeneration",), drop_needle=True), lineno=line)


class _Namespace(Namespace):
    def __repr__(self) -> str:
        return "<Namespace>"  # its contents can grow after a list of it was charged


def _through(name: str, node: nodes.Node) -> nodes.Expr:
    return nodes.Filter(node, name, [], [], None, None, lineno=node.lineno)


def _turns(items: Iterable[Any]) -> Iterator[Any]:
    for item in items:
        _budget.get().charge(None)
        yield item


def _metered(name: str, function: Callable[..., Any]) -> Callable[..., Any]:
    skip = hasattr(function, "jinja_pass_arg")  # Jinja then passes a context before the subject

    @wraps(function)
    def metered(*args: Any, **kwargs: Any) -> Any:
        subject, *rest = args[skip:]
        if name in ("join", "sum") and isinstance(subject, Iterator):
            subject = list(subject)
        named = [kwargs[key] for key in sorted(kwargs, reverse=True)]  # replace's order: old, new, count
        _budget.get().foresee(f"|{name}", subject, rest + named)
        return _budget.get().charge(function(*args[:skip], subject, *rest, **kwargs))

    return metered


def _tojson(
    value: Any,
    ensure_ascii: bool = False,
    indent: Any = None,
    separators: Any = None,
    sort_keys: bool = False,
) -> str:
    """Unlike Jinja's own filter, this one leaves HTML's characters and the order of keys alone."""
    encoder = json.JSONEncoder(ensure_ascii=ensure_ascii, indent=indent, separators=separators, sort_keys=sort_keys)
    return "".join(map(_budget.get().charge, encoder.iterencode(value)))


def _strftime_now(format: str) -> str:
    _budget.get().foresee("%", format, [])
    return datetime.now().strftime(format)


def _raise_exception(message: object) -> NoReturn:
    raise LlmcError(f"The model's chat template refuses these messages: {str(message)[:500]}")
