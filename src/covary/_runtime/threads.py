"""Running compiled loops on several threads.

An idle OpenMP or OpenBLAS thread spins for a while, on a core that another pool would need. So the loops borrow
torch's own threads, and BLAS is held to one thread inside them.
"""

import ctypes
import os
import threading
from collections.abc import Callable
from functools import cache
from typing import Any, TypeVar

import torch

T = TypeVar("T")
_MAX_THREADS = 64  # that OpenBLAS, as SciPy builds it, has buffers for
_pending: dict[int, Callable[[], None]] = {}
_has_forked = False


def thread_count() -> int:
    """The number of threads that torch may use."""
    return min(torch.get_num_threads(), _MAX_THREADS)


def in_parallel(work: Callable[[], Any], threads: int) -> None:
    """Call ``work`` on up to this many threads at once, the caller's among them, and raise what any of them raises.

    There may be fewer, so each call must take tasks until none is left.
    """
    if threads <= 1:
        work()
        return
    errors: list[BaseException] = []

    def guarded() -> None:
        try:
            work()
        except BaseException as error:
            errors.append(error)

    # OpenMP's threads do not survive a fork, and it would wait for them for ever.
    if _has_forked or (openmp := _openmp()) is None:
        helpers = [threading.Thread(target=guarded) for _ in range(threads - 1)]
        for helper in helpers:
            helper.start()
        guarded()
        for helper in helpers:
            helper.join()
    else:
        (start, end), key = openmp, id(guarded)
        _pending[key] = guarded
        try:
            start(_run_pending, key, threads)
            guarded()
        finally:
            end()
            del _pending[key]
    if errors:
        raise errors[0]


def map_ranges(task: Callable[[int, int], T], count: int, step: int) -> list[T]:
    """``task(start, stop)`` for consecutive ranges of ``count`` items, on torch's threads. The results are in order."""
    results: list[Any] = [None] * -(-count // step)
    pending = iter(range(len(results)))

    def work() -> None:
        for i in pending:
            results[i] = task(i * step, min((i + 1) * step, count))

    in_parallel(work, min(thread_count(), len(results)))
    return results


@ctypes.CFUNCTYPE(None, ctypes.c_void_p)
def _run_pending(key: int) -> None:
    _pending[key]()


@cache
def _openmp() -> tuple[Any, Any] | None:
    """The calls that start and end a parallel region in the OpenMP that torch is linked to, if it has them."""
    try:
        library = ctypes.CDLL(torch._C.__file__)
        start = ctypes.CFUNCTYPE(None, ctypes.c_void_p, ctypes.c_void_p, ctypes.c_uint)
        return start(("GOMP_parallel_start", library)), ctypes.CFUNCTYPE(None)(("GOMP_parallel_end", library))
    except (OSError, AttributeError):
        return None


@cache
def _blas_libraries() -> list[Any]:
    import scipy.linalg  # noqa: F401  (only libraries that are loaded are found)
    from threadpoolctl import ThreadpoolController

    return ThreadpoolController().select(user_api="blas").lib_controllers


def _set_threads(blas: Any, count: int) -> None:
    # From 3.8 on, threadpoolctl gives OpenBLAS to the first thread that sets it, and ignores the other threads.
    release = getattr(blas, "clear_controlling_thread", lambda force: None)
    release(force=True)
    blas.set_num_threads(count)
    release(force=True)


class _BlasLimit:
    """The setting is one for the whole process, so the first thread to enter changes it, and the last restores it."""

    def __init__(self) -> None:
        self.lock, self.users = threading.Lock(), 0
        self.changed: list[tuple[Any, int]] = []

    def __enter__(self) -> None:
        with self.lock:
            if not self.users:
                self.changed += [(blas, count) for blas in _blas_libraries() if (count := blas.num_threads or 1) > 1]
                for blas, _ in self.changed:
                    _set_threads(blas, 1)
            self.users += 1

    def __exit__(self, *error: object) -> None:
        with self.lock:
            self.users -= 1
            while self.changed and not self.users:
                blas, count = self.changed.pop(0)
                _set_threads(blas, count)


_blas_limit = _BlasLimit()


def one_blas_thread() -> _BlasLimit:
    """A block in which NumPy's and SciPy's BLAS start no threads of their own. It may be nested."""
    return _blas_limit


def _after_fork() -> None:
    global _has_forked
    _has_forked, _blas_limit.lock = True, threading.Lock()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_after_fork)
