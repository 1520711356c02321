"""Which names a generated C function may have. A command asks before it imports torch."""

import ctypes
import re
import sys
from pathlib import Path

# With those of C++, which may include the header.
_KEYWORDS = """alignas alignof and and_eq asm auto bitand bitor bool break case catch char class co_await co_return
co_yield compl concept const const_cast consteval constexpr constinit continue decltype default delete do double
dynamic_cast else enum explicit export extern false float for friend goto if inline int long main mutable namespace new
noexcept not not_eq nullptr operator or or_eq private protected public register reinterpret_cast requires restrict
return short signed sizeof static static_assert static_cast std struct switch template this thread_local throw true try
typedef typeid typename typeof union unsigned using virtual void volatile while xor xor_eq"""
# A header of such a name would hide the system's.
_HEADERS = """alloca assert complex ctype endian errno features fenv float inttypes limits locale math setjmp signal
stdarg stdbool stddef stdint stdio stdlib string strings tgmath time unistd wchar wctype"""
_LIBRARY = """abort abs atexit bsearch calloc clock div exit fclose fopen fpclassify fread free fwrite getenv isfinite
isgreater isgreaterequal isinf isless islessequal islessgreater isnan isnormal isunordered labs linux malloc
math_errhandling memcmp memcpy memmove memset offsetof printf puts qsort rand realloc remove rename scanf signbit
stderr stdin stdout strcmp strcpy strlen system unix BUFSIZ EOF FILE INFINITY NAN NULL"""
_MATH = """a?(cos|sin|tan)h?|atan2|cbrt|ceil|copysign|erfc?|exp(2|10|m1)?|fabs|fdim|floor|fma|fmax|fmin|fmod|frexp|\
hypot|[lt]?gamma|ilogb|[jy][01n]|ldexp|l{0,2}(rint|round)|log(10|1p|2|b)?|modf|nan|nearbyint|next(after|toward)|pow|\
remainder|remquo|scalbl?n|sqrt|trunc"""
_PATTERNS = (
    rf"c?({_MATH})[fl]?|\w+_t|(M|FP|FLT|L?DBL|DECIMAL|HUGE|MATH|SEEK|SIZE|PTRDIFF|U?INT[0-9A-Z]*)_[0-9A-Z_]+|"
    r"(weight|node|tmp)\d+_\w*|(ref_scalar|covary|EMX)_\w*"  # the file's own
)


def is_identifier(name: str) -> bool:
    """Whether C takes it for a name, and one that the language and its library leave free."""
    if not re.fullmatch("[A-Za-z][A-Za-z0-9_]*", name):
        return False
    return name not in (*_KEYWORDS.split(), *_LIBRARY.split()) and not re.fullmatch(_PATTERNS, name)


def function_name(path: Path) -> str:
    """The name of the function in this C file. Raises a ``ValueError`` if no function may have it."""
    name = path.stem
    # The linker would silently let a function stand in for the system's own of that name.
    if not is_identifier(name) or name.lower() in _HEADERS.split() or _in_system_library(name):
        other = "gp_" + re.sub(r"[^A-Za-z0-9]+", "_", name).strip("_").removesuffix("_t")
        raise ValueError(
            f"Cannot write {str(path)!r}: its function would be called {name!r}, which is not a C identifier, or is "
            f"one that C or its library has taken. Choose another name, such as {other.rstrip('_')}.c."
        )
    return name


def _in_system_library(name: str) -> bool:
    try:
        ctypes.CDLL("ucrtbase" if sys.platform == "win32" else None)[name]
    except (AttributeError, OSError):
        return False
    return True
