"""Counts the kernels and bytes of a compiled GPU program."""

import dataclasses
import math
import re
from typing import NamedTuple

_COMPUTATION = re.compile(r"^(ENTRY )?%(\S+) [^\n]*\{\n(.*?)^\}", re.MULTILINE | re.DOTALL)
_INSTRUCTION = re.compile(r"%(\S+) = (.*?) ([a-z][\w-]*)\((.*?)\)(,.*)?$", re.MULTILINE)
_REFERENCE = re.compile(r"%([^\s,)}]+)")
# These instructions launch no kernel: they only name values that are in memory already.
_NO_KERNEL = re.compile(
    r"parameter|constant|bitcast|(get-)?tuple(-element)?|opt-barrier|after-all|.*-(id|done)"
)
_READS_A_SLICE = ("slice", "dynamic-slice", "gather")
_WRITES_A_SLICE = "dynamic-update-slice"


@dataclasses.dataclass(frozen=True)
class Traffic:
    """The bytes that one run of a program moves, and its kernels, branches and loops.

    At a branch, or in a loop of unknown length, the GPU waits for its host.
    """

    bytes: int = 0
    kernels: int = 0
    branches: int = 0
    unknown_loops: int = 0

    def plus(self, other: "Traffic", times: int = 1) -> "Traffic":
        """Returns these counts with `times` copies of `other` added."""
        pairs = zip(dataclasses.astuple(self), dataclasses.astuple(other), strict=True)
        return Traffic(*(ours + times * theirs for ours, theirs in pairs))


class _Instruction(NamedTuple):
    """One HLO instruction. `bytes` is the size of its result."""

    kind: str
    bytes: int
    operands: list[str]
    attributes: str


_Body = dict[str, _Instruction]


def count_traffic(program: str) -> Traffic:
    """Counts the memory traffic and the kernels of a program, from its `compiled.as_text()`.

    It assumes that there is no cache, and counts a conditional as its cheapest branch.
    """
    bodies = {
        "entry" if entry else name: _instructions(text)
        for entry, name, text in _COMPUTATION.findall(program)
    }

    def called(instruction: _Instruction, role: str) -> list[_Body]:
        listed = re.findall(rf"\b{role}=(\{{.*?\}}|\S+)", instruction.attributes)
        return [bodies[name] for name in _REFERENCE.findall(" ".join(listed))]

    def body_traffic(body: _Body) -> Traffic:
        total = Traffic()
        for instruction in body.values():
            if not _NO_KERNEL.fullmatch(instruction.kind):
                total = total.plus(instruction_traffic(instruction, body))
        return total

    def instruction_traffic(instruction: _Instruction, body: _Body) -> Traffic:
        match instruction.kind:
            case "while":
                known = re.search(r"known_trip_count\D+(\d+)", instruction.attributes)
                once = body_traffic(*called(instruction, "body"))
                return Traffic(unknown_loops=not known).plus(once, int(known[1]) if known else 1)
            case "conditional":
                sides = map(body_traffic, called(instruction, r"\w+_computations?"))
                return Traffic(branches=1).plus(min(sides, key=lambda side: side.bytes))
            case "call":
                return body_traffic(*called(instruction, "to_apply"))
            case "fusion":
                return Traffic(_fused_bytes(instruction, *called(instruction, "calls")), 1)
        return Traffic(instruction.bytes + sum(body[n].bytes for n in instruction.operands), 1)

    return body_traffic(bodies["entry"])


def _instructions(text: str) -> _Body:
    body = {}
    for name, shape, kind, operands, attributes in _INSTRUCTION.findall(text):
        if kind == "custom-call":  # cuBLAS and cuDNN return a scratch buffer of bytes too.
            shape = re.sub(r"[su]8\[\d+\]", "", shape)
        body[name] = _Instruction(kind, _bytes(shape), _REFERENCE.findall(operands), attributes)
    return body


def _bytes(shape: str) -> int:
    """Returns the total size of the arrays in a shape such as `(bf16[8,64]{1,0}, pred[])`."""
    return sum(
        int(bits or 8) * math.prod(map(int, re.findall(r"\d+", sides))) // 8
        for bits, sides in re.findall(r"\b[a-z]+(\d*)\[([\d,]*)\]", shape)
    )


def _fused_bytes(fusion: _Instruction, body: _Body) -> int:
    """Returns the bytes that a fusion reads and writes.

    A fusion that slices an array reads only the slice, and one that updates a slice does so in
    place.
    """

    def read_from(name: str) -> int:
        wanted = 0
        for user_name, user in body.items():
            if name in user.operands[1:]:
                wanted += body[name].bytes
            elif user.operands[:1] != [name] or user.kind == _WRITES_A_SLICE:
                continue
            elif user.kind == "bitcast":
                wanted += read_from(user_name)
            else:
                wanted += user.bytes if user.kind in _READS_A_SLICE else body[name].bytes
        return min(wanted, body[name].bytes)

    updates = [update for update in body.values() if update.kind == _WRITES_A_SLICE]
    untouched = sum(update.bytes - body[update.operands[1]].bytes for update in updates)
    inputs = [name for name in body if body[name].kind == "parameter"]
    return sum(map(read_from, inputs)) + max(fusion.bytes - untouched, 0)
