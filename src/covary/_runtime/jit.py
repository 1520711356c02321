"""Compiling with Numba, and the few machine operations that Python cannot spell.

Numba compiles a function again inside each of its callers. So anything large is a `routine`: it is compiled once, and
called by its address.
"""

from collections.abc import Callable
from typing import Any

import numba
from llvmlite import binding, ir
from numba import extending, types
from numba.core import cgutils, sigutils
from numba.core.ccallback import CFunc

from covary._runtime.disk_cache import disk_cache

# Sums may be reordered, which lets them vectorize. No flag assumes that numbers are finite.
_OPTIONS: dict[str, Any] = {"error_model": "numpy", "fastmath": {"contract", "reassoc"}, "boundscheck": False}
_IN_ORDER = _OPTIONS | {"fastmath": {"contract"}}
_TYPES = {"i": types.int64, "I": types.CPointer(types.int64), "F": types.CPointer(types.float64)}
_loaded: list[CFunc] = []  # machine code lives only as long as its owner

# Numba's own annotations lack its private options, and count the typing context among an intrinsic's arguments.
njit: Any = numba.njit
intrinsic: Any = extending.intrinsic
inlined = njit(inline="always", **_OPTIONS)
elementary = njit(forceinline=True, no_cpython_wrapper=True, no_cfunc_wrapper=True, **_IN_ORDER)


def compiled(function: Callable[..., Any]) -> Any:
    """Compile a function on its first call, or load it from the disk. It runs without the interpreter's lock."""
    cache = disk_cache(function)
    dispatcher = njit(nogil=True, no_cfunc_wrapper=True, **_OPTIONS)(function)
    dispatcher._cache = cache
    return dispatcher


def address_of(function: Callable[..., Any], arguments: str, source: str = "") -> int:
    """Compile a function that returns nothing, or load it from the disk, for `call`.

    Args:
        function: The Python function.
        arguments: A letter for each: ``i`` is an integer, ``I`` and ``F`` are pointers to int64 and float64.
        source: Its text, if that was generated. Its arithmetic is then kept in order.
    """
    cache = disk_cache(function, source)
    signature = sigutils.normalize_signature(types.void(*[_TYPES[letter] for letter in arguments]))
    result: Any = CFunc(function, signature, {}, (_IN_ORDER if source else _OPTIONS) | {"_nrt": False})
    result._cache = cache
    result.compile()
    _loaded.append(result)
    return result.address


def routine(arguments: str) -> Callable[[Callable[..., Any]], Any]:
    """Make a function one that only compiled code calls, with these ``arguments`` (see `address_of`)."""

    def decorate(function: Callable[..., Any]) -> Any:
        name = f"{function.__module__}.{function.__name__}"
        return external(name, address_of(function, arguments), arguments)

    return decorate


def external(name: str, address: int, arguments: str) -> Any:
    """The machine code at an address, as a function for compiled code. Cached callers find it by its name."""
    binding.add_symbol(name, address)
    return types.ExternalFunction(name, types.void(*[_TYPES[letter] for letter in arguments]))


def _call(builder: Any, address: Any, values: list[Any]) -> None:
    kind = ir.FunctionType(ir.VoidType(), [value.type for value in values])
    builder.call(builder.inttoptr(address, kind.as_pointer()), values)


@intrinsic
def call(typing: Any, address: Any, arguments: Any) -> Any:
    """Call the function at an address with a tuple of arguments."""

    def build(context: Any, builder: Any, signature: Any, values: Any) -> None:
        _call(builder, values[0], cgutils.unpack_tuple(builder, values[1]))

    return types.void(types.int64, arguments), build


@intrinsic
def call_fortran(typing: Any, address: Any, arguments: Any) -> Any:
    """`call`, with each integer or character code passed by reference, in 32 bits."""

    def build(context: Any, builder: Any, signature: Any, values: Any) -> None:
        def passed(value: Any) -> Any:
            is_integer = isinstance(value.type, ir.IntType)
            return cgutils.alloca_once_value(builder, builder.trunc(value, ir.IntType(32))) if is_integer else value

        _call(builder, values[0], [passed(value) for value in cgutils.unpack_tuple(builder, values[1])])

    return types.void(types.int64, arguments), build


@intrinsic
def pointer(typing: Any, array: Any) -> Any:
    """A pointer to the start of a contiguous array, which the caller must keep alive."""

    def build(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        return context.make_array(array)(context, builder, values[0]).data

    return (types.CPointer(array.dtype)(array), build) if array.is_c_contig else None


@intrinsic
def at(typing: Any, start: Any, offset: Any) -> Any:
    """The pointer ``offset`` elements after ``start``."""
    return start(start, types.int64), lambda context, builder, signature, values: builder.gep(values[0], [values[1]])


def _pointer_at(kind: Any) -> Any:
    @intrinsic
    def convert(typing: Any, address: Any) -> Any:
        def build(context: Any, builder: Any, signature: Any, values: Any) -> Any:
            return builder.inttoptr(values[0], context.get_value_type(signature.return_type))

        return types.CPointer(kind)(types.int64), build

    return convert


floats_at, doubles_at = _pointer_at(types.float32), _pointer_at(types.float64)


@intrinsic
def fetch_add(typing: Any, counter: Any, amount: Any) -> Any:
    """Add to an int64 atomically, and return what it held. Other threads then see all earlier writes too."""

    def build(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        return builder.atomic_rmw("add", *values, "seq_cst")

    return types.int64(counter, types.int64), build


@intrinsic
def is_set(typing: Any, flag: Any) -> Any:
    """Whether an int64 that other threads change is not zero. If so, this thread sees what they wrote before it."""

    def build(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        return builder.icmp_signed("!=", builder.load_atomic(values[0], "acquire", 8), ir.IntType(64)(0))

    return types.boolean(flag), build


def _reinterpreted(source: Any, target: Any) -> Any:
    @intrinsic
    def convert(typing: Any, value: Any) -> Any:
        def build(context: Any, builder: Any, signature: Any, values: Any) -> Any:
            return builder.bitcast(values[0], context.get_value_type(target))

        return target(source), build

    return convert


to_bits, from_bits = _reinterpreted(types.float64, types.int64), _reinterpreted(types.int64, types.float64)
