"""A snapshot of the settings can be put back in force, later or on another thread."""

from concurrent.futures import ThreadPoolExecutor

from covary import settings


def in_force():
    return settings.prior_mode.on(), settings.cholesky_max_tries.value(), settings.cholesky_max_tries.is_default()


def under(saved):
    with settings.restored(saved):
        return in_force()


def test_a_snapshot_outlives_its_block_on_any_thread():
    with settings.prior_mode():
        saved = settings.snapshot()
    with ThreadPoolExecutor(1) as pool:
        assert pool.submit(under, saved).result() == (True, 3, True)
        assert pool.submit(in_force).result() == (False, 3, True)


def test_a_snapshot_hides_the_blocks_around_it_until_it_ends():
    saved = settings.snapshot()
    with settings.cholesky_max_tries(7):
        assert under(saved) == (False, 3, True)
        assert in_force() == (False, 7, False)


def test_a_snapshot_keeps_the_defaults_of_its_time():
    saved = settings.snapshot()
    settings.cholesky_max_tries._set_value(5)
    try:
        assert under(saved) == (False, 3, True)
        assert in_force() == (False, 5, True)
    finally:
        settings.cholesky_max_tries._set_value(3)
