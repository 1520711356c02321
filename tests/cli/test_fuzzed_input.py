"""Whatever bytes our parsers are given, only our own errors come out. STRESS=50 tries 50 times as many."""

import copy
import gzip
import io
import os
import random
import signal
import warnings
from contextlib import contextmanager, suppress
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from support.model_files import CASES, outputs, places, rewritten
from support.tables import SCRAPS

import covary
from covary.automatic.kernel_text import KERNELS, parse
from covary.cli import main
from covary.cli.tables import Reading, read_table
from covary.errors import CovaryError, KernelTextError, ModelFileError, TableError
from covary.sklearn import GPRegressor

resource = pytest.importorskip("resource")
EFFORT = int(os.environ.get("STRESS", "1"))


def fuzz(attempt, count):
    """Each attempt has a generator of its own, 20 s of processor time and, on Linux, 4 GiB more address space."""
    faults = {}
    for seed in range(count * EFFORT):
        try:
            with capped(), warnings.catch_warnings():
                warnings.simplefilter("ignore")
                attempt(random.Random(seed))
        except (Exception, Overdue) as error:
            faults.setdefault(f"{type(error).__name__}: {str(error)[:150]}", (seed, getattr(error, "__notes__", "")))
    assert not faults, "\n".join(f"{fault} {where}" for fault, where in faults.items())


class Overdue(BaseException):
    pass


@contextmanager
def capped():
    def overdue(*arguments):
        raise Overdue

    limits, handler = resource.getrlimit(resource.RLIMIT_AS), signal.signal(signal.SIGPROF, overdue)
    with suppress(FileNotFoundError, ValueError):
        used = int(Path("/proc/self/statm").read_text().split()[0]) * resource.getpagesize()
        resource.setrlimit(resource.RLIMIT_AS, (used + 2**32, limits[1]))
    signal.setitimer(signal.ITIMER_PROF, 20)
    try:
        yield
    finally:
        signal.setitimer(signal.ITIMER_PROF, 0)
        signal.signal(signal.SIGPROF, handler)
        resource.setrlimit(resource.RLIMIT_AS, limits)


def mangled(content, chance, scraps=()):
    content = bytearray(content)
    for _ in range(chance.choice([1, 1, 2, 6])):
        at, scrap = chance.randrange(len(content) + 1), chance.choice([chance.randbytes(1), b"\xff", b"9", *scraps])
        if chance.random() < 0.6:
            content[at : at + len(scrap)] = scrap
        else:
            content[at : at + chance.choice([0, 0, 1, 9, 10**6])] = scrap * chance.choice([0, 1, 1, 400])
    return bytes(content)


def test_any_text_is_a_kernel_or_is_refused():
    def attempt(chance):
        words = [*KERNELS, *"+*()+*() \0\n.-é\ud800İ", "RBF", "9" * 5000, "(" * 49, "(" * 5000, "rbf+" * 49]
        with suppress(KernelTextError):
            assert parse("".join(chance.choices(words, k=chance.randrange(7))))

    fuzz(attempt, 200)
    with pytest.raises(CovaryError, match="bracket") as caught:
        GPRegressor("(rbf").fit([[0], [1]], [0, 1])
    assert isinstance(caught.value, ValueError)


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    folder, names = tmp_path_factory.mktemp("models"), list(CASES) if EFFORT > 1 else ["vecchia", "two classes"]
    fitted = {folder / name: CASES[name]() for name in names}
    for path, (estimator, _) in fitted.items():
        covary.save(estimator, path)
    return [(path, x[:3]) for path, (_, x) in fitted.items()]


def test_any_bytes_are_the_model_or_are_refused(files, tmp_path):
    def attempt(chance):
        source, x = chance.choice(files)
        (path := tmp_path / "model").write_bytes(mangled(source.read_bytes(), chance, [b"[", b'"', b"F32", b"I64"]))
        with suppress(ModelFileError):
            np.testing.assert_equal(outputs(covary.load(path), x), outputs(covary.load(source), x))

    fuzz(attempt, 60)


VALUES = [None, True, -1, 0, 1, 2, 0.5, 2000, 10**12, 10**400, 1e300, 1e-300, np.nan, np.inf, "", "x", [], {}, [99]]
VALUES += [[-1], [0, 0], [[0]], [[1.0], [2.0]], "sum", "scale", "rbf", "date", "category", "time", "number"]
VALUES += ["vecchia", "variational", "state-space", "dense", "GPClassifier", "GPRegressor"]
CHANGES = [np.zeros_like, np.negative, np.ravel, np.transpose, lambda a: a * 1e300, lambda a: a * 1e-300]
CHANGES += [lambda a: a[None], lambda a: a[..., None], lambda a: np.stack([a, a]), lambda a: np.atleast_1d(a)[:0]]
CHANGES += [lambda a: np.atleast_1d(a)[..., :1], lambda a: np.array(1.0), lambda a: np.ones((3, 2))]


def test_a_changed_file_with_a_valid_checksum_predicts_or_is_refused(files, tmp_path):
    def attempt(chance):
        def change(description, arrays):
            if chance.random() < 0.3:
                name = chance.choice([*sorted(arrays), "gp0.noise", "0.0.inducing", "head.extra"])
                arrays[name] = np.array(chance.choice(CHANGES)(arrays.get(name, arrays["inputs"])), order="C")
                done.append(f"{name} {arrays[name].shape}")
                return
            entries = list(places(description))
            (node, key), (other, name) = chance.choice(entries), chance.choice(entries)
            node[key] = copy.deepcopy(chance.choice(VALUES) if chance.random() < 0.85 else other[name])
            done.append(f"{key}={str(node[key])[:40]}")

        (source, _), done = chance.choice(files), []
        rewritten(source, path := tmp_path / "model", change)
        try:
            with suppress(CovaryError):
                estimator = covary.load(path)
                # The file says what it is called with.
                names = getattr(estimator, "feature_names_in_", None)
                points = estimator._covary_model.mixtures[0].x[:3].numpy()
                points = points if names is None else pd.DataFrame(points, columns=names)
                found = outputs(estimator, points)
                assert all(len(each) == len(points) and not np.isnan(each).any() for each in found), "NaN or shape"
                assert len(estimator.predict(points)) == len(points)
        except BaseException as error:
            error.add_note(f"{source.name}: {done}")
            raise

    fuzz(attempt, 30)


@pytest.mark.parametrize(
    "change",
    [
        lambda about, arrays: arrays.update({"0.0.inducing": arrays["inputs"]}),
        lambda about, arrays: arrays.update({"0.0.observation.noise": np.array(-9.0)}),
        lambda about, arrays: about["columns"][1].update(categories=["a", "a"]),
        lambda about, arrays: about["columns"][1].update(categories=[[1]]),
        lambda about, arrays: about["mixtures"][0]["members"][0].update(method="state-space", options={}),
    ],
)
def test_what_would_fail_in_a_prediction_is_refused_on_loading(change, files, tmp_path):
    rewritten(next(path for path, _ in files if path.name == "vecchia"), tmp_path / "model", change)
    with pytest.raises(ModelFileError, match="damaged"):
        covary.load(tmp_path / "model")


def test_the_command_line_takes_any_metadata(files, tmp_path):
    source = next(path for path, _ in files if path.name == "two classes")
    rewritten(source, tmp_path / "model", lambda about, arrays: about.update(metadata={"command_line": "fit"}))
    (tmp_path / "t.csv").write_text("x0,x1\n0.1,0.2\n")
    assert main(["predict", str(tmp_path / "model"), str(tmp_path / "t.csv")]) == 0


def test_any_mangled_table_is_read_or_is_refused(tmp_path):
    frame = pd.DataFrame(
        {"when": pd.date_range("2024-01-01", periods=6), "x": np.arange(6) * 1e3 + 0.5, "c": [*"abcabc"]}
    )
    frame.to_parquet(parquet := io.BytesIO())
    texts = [
        frame.to_csv().encode(),
        frame.to_csv(sep=";", decimal=",", date_format="%d.%m.%Y %H:%M").encode("utf-16"),
        frame.to_csv(sep="\t", header=False, date_format="%Y-%m-%dT%H:%M:%S+01:00").encode(),
        ("# a note\n" + frame.to_string(index=False)).encode(),
        b'sep=,\na,b,c\n"$1,200.50",12%,9:30 pm\n(3),5%,10:00 am\n',
    ]
    scraps = [scrap.encode() for scrap in SCRAPS]

    def attempt(chance):
        content = mangled(chance.choice([*texts, parquet.getvalue(), gzip.compress(texts[0], mtime=0)]), chance, scraps)
        (path := tmp_path / "table").write_bytes(content)
        with suppress(TableError):
            table = read_table(path, Reading(header=chance.choice([None, None, True, False])))
            assert table.text().shape == (len(table), len(table.names))
            for name in table.names[:5]:
                with suppress(TableError):
                    kind = chance.choice([None, None, None, "number", "date", "time", "category"])
                    assert len(table.column(name, kind).values) == len(table)

    fuzz(attempt, 25)
