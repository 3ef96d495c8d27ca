"""Reads the PTX text of one kernel."""

import re
from dataclasses import dataclass, field

# Modifiers that speak of caches, scopes or convergence, none of which changes a result here.
_HINTS = re.compile(
    r"::cta|\.(L[12]::\w+|ca|cg|cs|cv|wb|wt|nc|volatile|sync|aligned|uni|cta|gpu|sys|relaxed|acq_rel|acquire|release)"
    r"(?=\.|:|$)"
)
_STATEMENT = re.compile(r"(?:@(!?)(\S+)\s+)?([a-z]\S*)\s*(.*)", re.DOTALL)
_OPERAND = re.compile(r"\{[^}]*\}|\[[^\]]*\]|[^,\s]+")
_NAME = re.compile(r"[^{},|\s]+")


@dataclass
class Instruction:
    name: str
    operands: list[str]
    offsets: list[int]  # of the operands that are addresses
    guard: str | None
    negated: bool
    target: str | None  # a branch's label
    line: int
    source: str  # the line of Python that it came from


@dataclass
class Listing:
    name: str = ""
    parameters: dict[str, str] = field(default_factory=dict)  # their types
    tables: dict[str, bytes] = field(default_factory=dict)  # in global memory
    symbols: list[str] = field(default_factory=list)  # the starts of shared and of local memory
    wide: set[str] = field(default_factory=set)  # the 64-bit registers
    labels: dict[str, int] = field(default_factory=dict)
    instructions: list[Instruction] = field(default_factory=list)


def parse(ptx):
    files = dict(re.findall(r'\.file\s+(\d+) "(.*?)"', ptx))
    ptx = re.sub(r"//.*", "", ptx).partition(".section")[0]
    entry = re.search(r"\.entry (\w+)\((.*?)\)[^{]*\{", ptx, re.DOTALL)
    listing = Listing(entry[1])
    listing.parameters = {name: kind for kind, name in re.findall(r"\.param \.(\w+).* (\w+)", entry[2])}
    listing.symbols = re.findall(r"\.(?:shared|local) \.align \d+ \.b8\s+(\w+)\[", ptx)
    for name, values in re.findall(r"\.global \.align \d+ \.b8 (\w+)\[\d+\] = \{(.*?)\}", ptx):
        listing.tables[name] = bytes(map(int, values.split(",")))

    source, unfinished = "?", ""
    lines = ptx[entry.end() :].split("\n")
    for number, line in enumerate(lines, ptx.count("\n", 0, entry.end()) + 1):
        words = line.split()
        if not words or words[0] == ".file":
            continue
        if words[0] == ".loc":
            source = f"{files[words[1]]}:{words[2]}"
        elif words[0].endswith(":"):
            listing.labels[words[0][:-1]] = len(listing.instructions)
        else:
            *statements, unfinished = f"{unfinished} {line}".split(";")
            for statement in statements:
                _add(listing, statement.lstrip("{} \t"), number, source)
    return listing


def _add(listing, statement, line, source):
    if declared := re.match(r"\.reg\s+\.\w64\s+(.*)", statement):
        for name, count in re.findall(r"([%\w]+)(?:<(\d+)>)?", declared[1]):
            listing.wide |= {f"{name}{index}" for index in range(int(count))} if count else {name}
    if not statement or statement.startswith((".reg", ".local", ".shared", ".pragma")):
        return
    negated, guard, spelling, rest = _STATEMENT.match(statement).groups()
    name, groups, offsets = _HINTS.sub("", spelling), [], []
    for operand in _OPERAND.findall(rest):
        if operand.startswith("["):
            operand, _, offset = operand[1:-1].partition("+")
            offsets.append(int(offset or 0))
        groups.append(_NAME.findall(operand))
    if "cache_hint" in spelling or name.startswith("createpolicy"):
        groups.pop()
    if name.startswith("mov.") and len(groups[0]) != len(groups[1]):
        name = name.replace("mov", "pack" if len(groups[0]) == 1 else "unpack")
    operands = [operand for group in groups for operand in group]
    target = operands.pop() if name == "bra" else None
    listing.instructions.append(
        Instruction(name, operands, offsets, guard, bool(negated), target, line, source)
    )
