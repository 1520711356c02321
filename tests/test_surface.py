"""The public surface against its record."""

import pytest
import surface


def test_no_recorded_promise_is_broken_and_every_addition_is_recorded():
    recorded = surface.RECORD.read_text().splitlines()
    broken = surface.broken(recorded, surface.lines(inherited=True))
    assert not broken, "Users rely on these, which are gone or changed:\n" + "\n".join(broken)
    added = sorted(set(surface.lines()) - set(recorded))
    assert not added, "Make these private, or promise them with `python tests/surface.py`:\n" + "\n".join(added)


@pytest.mark.parametrize(
    ("now", "breaks"),
    [
        ("f(a, b=1, *, c=2, d=3)", False),
        ("f(a, b=1, d=3, c=2, **more)", False),
        ("g(a, b=1, *, c=2)", True),
        ("f", True),
        ("f(a, b=1)", True),
        ("f(a, b=2, *, c=2)", True),
        ("f(a, d=3, b=1, *, c=2)", True),
        ("f(a, *, b=1, c=2)", True),
        ("f(a, /, b=1, *, c=2)", True),
        ("f(a, b=1, *, c=2, d)", True),
    ],
)
def test_a_signature_may_only_gain_optional_parameters(now, breaks):
    assert bool(surface.broken(["f(a, b=1, *, c=2)"], [now])) == breaks
