"""Gives each register and constant of a kernel its place in a warp's rows of 32 lanes."""

import re
from collections import defaultdict

_SPECIAL = [
    "%tid.x",
    "%laneid",
    "%warpid",
    *(f"%{name}.{axis}" for name in ("ctaid", "nctaid") for axis in "xyz"),
]
_NUMBER = re.compile(r"0[fd]([0-9a-f]+)|(-?\d\w*?)u?", re.IGNORECASE)
_REGISTER = re.compile(r"%[a-zA-Z]{1,3}\d*|[a-zA-Z_]\w{0,7}")  # not %clock, %smid or a symbol


class Registers:
    """PTX names a new register for every result. Those that live in one basic block share rows here,
    which keeps a warp within the processor's cache."""

    def __init__(self, listing, tables):
        """`tables` holds the address of each."""
        self.rows = {name: row for row, name in enumerate(_SPECIAL)}
        self.row_count = len(_SPECIAL)
        self.constants = {}  # by row
        for name in (*listing.symbols, "%tid.y", "%tid.z"):
            self._add_constant(name, 0)
        for index, name in enumerate(listing.parameters):
            self._add_constant(name, 8 * index)
        for name, address in tables.items():
            self._add_constant(name, address)

        free = {False: [], True: []}  # by width
        last_uses, short_lived = _last_uses_within_a_block(listing), set()
        for index, instruction in enumerate(listing.instructions):
            names = _names(instruction)
            for name in names:
                if name in self.rows:
                    continue
                wide = name in listing.wide
                if number := _NUMBER.fullmatch(name):
                    self._add_constant(name, int(number[1], 16) if number[1] else int(number[2], 0))
                elif not _REGISTER.fullmatch(name):
                    raise NotImplementedError(f"{listing.name}: the operand {name} is not implemented")
                elif name in last_uses:
                    self.rows[name] = free[wide].pop() if free[wide] else self._new_row(wide)
                    short_lived.add(name)
                else:
                    self.rows[name] = self._new_row(wide)
            for name in names:
                if name in short_lived and last_uses[name] == index:
                    short_lived.remove(name)
                    free[name in listing.wide].append(self.rows[name])

    def _new_row(self, wide):
        row = self.row_count
        self.row_count += 2 if wide else 1
        return row

    def _add_constant(self, name, value):
        self.rows[name] = row = self._new_row(wide=True)
        self.constants[row] = value % 2**64


def _names(instruction):
    return [instruction.guard, *instruction.operands] if instruction.guard else instruction.operands


def _last_uses_within_a_block(listing):
    starts = {
        listing.labels[instruction.target] for instruction in listing.instructions if instruction.target
    }
    block, blocks, last_uses = 0, defaultdict(set), {}
    for index, instruction in enumerate(listing.instructions):
        block += index in starts
        for name in _names(instruction):
            blocks[name].add(block)
            last_uses[name] = index
        block += bool(instruction.target)
    return {name: index for name, index in last_uses.items() if len(blocks[name]) == 1}
