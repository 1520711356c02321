"""A lock for temporary changes to process-wide state: warning filters, loggers and GPyTorch's settings."""

import threading
import warnings
from collections.abc import Iterator
from contextlib import contextmanager

_LOCK = threading.RLock()


@contextmanager
def exclusively() -> Iterator[None]:
    """``catch_warnings``, one thread at a time. Two that overlap would each restore what the other had changed."""
    with _LOCK, warnings.catch_warnings():
        yield
