"""Checks of a caller's arguments, whose errors name the argument and what it may be."""

from collections.abc import Collection
from numbers import Integral, Real
from typing import Any, NoReturn, cast

from llmc.base.errors import LlmcError, brief


def _refuse(name: str, value: object, expectation: str) -> NoReturn:
    raise LlmcError(f"`{name}` must be {expectation}, not {brief(value)}.", parameter=name)


def check_choice(name: str, value: object, choices: Collection[str | None]) -> None:
    if not isinstance(value, str | None) or value not in choices:
        _refuse(name, value, "one of " + ", ".join(filter(None, choices)))


def check_count(name: str, value: Any, least: int, most: int, optional: bool = False) -> None:
    if value is None and optional:
        return
    if isinstance(value, bool) or not isinstance(value, Integral) or not least <= int(value) <= most:
        _refuse(name, value, f"a whole number from {least} to {most}")


def check_number(name: str, value: Any, least: float, most: float, above: bool = False) -> None:
    """With `above`, `least` itself is refused."""
    if (
        isinstance(value, bool)
        or not isinstance(value, Real)
        or not least <= cast(float, value) <= most
        or (above and value == least)
    ):
        span = f"above {least:g} and up to {most:g}" if above else f"from {least:g} to {most:g}"
        _refuse(name, value, f"a number {span}")
