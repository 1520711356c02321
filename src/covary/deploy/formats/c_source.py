"""The text of a C file and its header, from what the generator wrote.

The generator gives each intermediate result an array of its own, and exports its weights. Here the arrays are reused,
so that they fit on a thread's stack, and all but the one function becomes private.
"""

import json
import math
import re
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from covary.errors import ExportError

ENTRY = "covary_model"
MARK = "/* Written by covary"

_TYPES = {"float64": "double", "float32": "float", "bool": "bool"}
_SMALL, _RECOMPUTED_CALLS, _IDLE_CALLS = 64, 4, 32


class Argument(NamedTuple):
    """One pointer that the function takes."""

    name: str
    dtype: np.dtype
    shape: tuple[int, ...]
    is_input: bool

    @property
    def type(self) -> str:
        return _TYPES.get(self.dtype.name, f"{self.dtype.name}_t")

    @property
    def size(self) -> int:
        return math.prod(self.shape)


class _Call(NamedTuple):
    function: str
    arguments: list[str]
    writes: list[str]


class _Array(NamedTuple):
    type: str
    size: int

    @property
    def bytes(self) -> int:
        bits = re.search(r"\d+", self.type)
        return self.size * (int(bits[0]) // 8 if bits else {"bool": 1, "float": 4}.get(self.type, 8))


def prototype(name: str, arguments: Sequence[Argument]) -> str:
    return f"void {name}({', '.join('const ' * a.is_input + f'{a.type} *{a.name}' for a in arguments)})"


def source(generated: str, name: str, arguments: Sequence[Argument]) -> tuple[str, int]:
    """The C file, and the bytes that its arrays take on the stack."""
    parts = re.fullmatch(
        rf"/\*.*?\*/(.*)_Bool {ENTRY}_load\(.*?\n}}\s*void {ENTRY}\((.*?)\) {{\n(.*)}}\s*", generated, re.DOTALL
    )
    if parts is None or re.search(r"\b(malloc|calloc|alloca|fopen)\(|^ +static (?!const)", generated, re.MULTILINE):
        raise _unexpected()
    definitions, parameters, body = parts.groups()
    definitions = re.sub(r"^extern const .*\n", "", definitions, flags=re.MULTILINE)
    definitions = re.sub(r"^const ", "static const ", definitions, flags=re.MULTILINE)
    definitions = definitions.replace(", const int64_t ", ", EMX_UNUSED const int64_t ")  # sizes that are built in

    arrays, calls, written = {}, [], set[str]()
    for line in filter(None, map(str.strip, body.splitlines())):
        if declared := re.fullmatch(r"(\w+) (tmp\w+)((?:\[\d+\])+);", line):
            arrays[declared[2]] = _Array(declared[1], math.prod(map(int, re.findall(r"\d+", declared[3]))))
        elif called := re.fullmatch(r"(node\w+)\(([\w, ]*)\);", line):
            used = called[2].split(", ")
            calls.append(_Call(called[1], used, [each for each in used if each in arrays and each not in written]))
            written.update(used)
        else:
            raise _unexpected()
    given = dict(zip(re.findall(r"(\w+)(?:\[[^\]]*\])+", parameters), (a.name for a in arguments), strict=True))
    slots, statements = _with_reused_arrays(list(_with_recomputing(calls, arrays)), arrays, given)
    lines = [
        *(f"{slot.type} {label}[{slot.size}];" for label, slot in slots.items()),
        *(f"(void){argument.name};" for argument in arguments if argument.is_input),
        *statements,
    ]
    declaration = prototype(name, arguments)
    text = (
        f"{MARK}, with emx-onnx-cgen. {name}.h says how to call it. */{definitions}{declaration};\n\n{declaration} {{\n"
    )
    return text + "".join(f"    {line}\n" for line in lines) + "}\n", sum(slot.bytes for slot in slots.values())


def _unexpected() -> ExportError:
    return ExportError("emx-onnx-cgen wrote C for this model that covary cannot make safe among threads. Use .onnx.")


def _with_recomputing(calls: Sequence[_Call], arrays: dict[str, _Array]) -> Iterator[_Call]:
    """The calls, with a large but cheap array computed again rather than kept for long.

    Gradients would otherwise keep the differences from all the training points, in every feature.
    """
    recipes: dict[str, tuple[_Call, int]] = {}
    last_used: dict[str, int] = {}

    def emitted(call: _Call, now: int) -> Iterator[_Call]:
        for name in call.arguments:
            if name in recipes and name not in call.writes and now - last_used[name] > _IDLE_CALLS:
                yield from emitted(recipes[name][0], now)
            last_used[name] = now
        yield call

    for now, call in enumerate(calls):
        yield from emitted(call, now)
        large = [name for name in call.arguments if name in arrays and arrays[name].size > _SMALL]
        cost = 1 + sum(recipes.get(name, (call, _RECOMPUTED_CALLS))[1] for name in large if name not in call.writes)
        if (
            len(call.writes) == 1
            and call.writes[0] in large
            and cost <= _RECOMPUTED_CALLS
            and "gemm" not in call.function
        ):
            recipes[call.writes[0]] = call, cost


def _with_reused_arrays(
    calls: Sequence[_Call], arrays: dict[str, _Array], given: dict[str, str]
) -> tuple[dict[str, _Array], list[str]]:
    """The arrays to declare, and the statements. Going backwards, an array is taken from its last use to its making."""
    slots: dict[str, _Array] = {}
    taken: dict[str, str] = {}
    statements = []
    for call in reversed(calls):
        for name in (name for name in call.arguments if name in arrays and name not in taken):
            kind, size = arrays[name]
            fits = (label for label, slot in slots.items() if slot.type == kind and size <= slot.size <= 4 * size + 8)
            busy = set(taken.values())
            taken[name] = next((label for label in fits if label not in busy), f"covary_{len(slots)}")
            slots.setdefault(taken[name], arrays[name])
        # Through void, since C99 lets no array of arrays pass for a const one, nor for one of another shape.
        pointers = [
            f"(void *){own}" if (own := taken.get(name) or given.get(name)) else name for name in call.arguments
        ]
        statements.append(f"{call.function}({', '.join(pointers)});")
        for name in call.writes:
            taken.pop(name, None)
    return slots, statements[::-1]


def header(name: str, arguments: Sequence[Argument], stack: int, metadata: str, notes: Sequence[str]) -> str:
    """The header, whose comment says all that a caller needs to know."""
    columns = json.loads(metadata).get("feature_names") or ()
    lines = [
        f"{name} predicts with a Gaussian process. It needs only libm, allocates nothing and keeps no state, so any",
        f"number of threads may call it. Its arrays take {stack:,} bytes of the stack.",
        "",
        "Each argument points to an array in row-major order, and none may overlap another:",
        *(f"  {'in ' if a.is_input else 'out'}  {a.name}{''.join(f'[{size}]' for size in a.shape)}" for a in arguments),
        *(["", "The columns of x:"] if columns else []),
        *(f"  {i}  {json.dumps(column)}" for i, column in enumerate(columns)),
        *(["", *notes] if notes else []),
        "",
        f"Metadata: {metadata}",
    ]
    comment = "".join(f" * {_as_comment(line)}".rstrip() + "\n" for line in lines)
    macros = "".join(f"#define {name.upper()}_{a.name.upper()}_SIZE {a.size}\n" for a in arguments)
    includes = sorted({"stdbool" if a.type == "bool" else "stdint" for a in arguments if a.dtype.kind != "f"})
    return (
        f"{MARK}.\n *\n{comment} */\n#ifndef COVARY_{name}_H\n#define COVARY_{name}_H\n\n"
        + "".join(f"#include <{each}.h>\n\n" for each in includes)
        + f"{macros}#define {name.upper()}_STACK_BYTES {stack}\n\n"
        + f'#ifdef __cplusplus\nextern "C"\n#endif\n{prototype(name, arguments)};\n\n#endif\n'
    )


def _as_comment(text: str) -> str:
    """Escaped as JSON does: all but printable ASCII, and what could end a comment, form a trigraph or join lines."""
    unsafe = r"[^ -~]|(?<=\*)/|/(?=\*)|(?<=\?)\?|\\(?= *$)"
    return re.sub(unsafe, lambda c: f"\\u{ord(c[0]):04x}" if c[0].isascii() else json.dumps(c[0])[1:-1], text)
