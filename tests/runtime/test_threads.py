"""Threads that predict, differentiate and export at once agree with a single thread."""

import sys
import threading
import warnings
from concurrent.futures import ThreadPoolExecutor

import torch
from support import written_for_gpytorch
from support.oracles import close
from support.small_fits import PREDICTORS, X, Y, export, frozen, model

import covary


@PREDICTORS
def test_eight_threads_agree_with_one_from_the_first_prediction(make, inputs):
    queries, alone, interval = (
        [torch.rand(size, 3) for size in (1, 2, 5, 70) * 2],
        make(inputs),
        sys.getswitchinterval(),
    )
    expected, together = [alone(query) for query in queries], threading.Barrier(8)

    def work(predictor, query):
        together.wait(60)
        return [predictor(query) for _ in range(3)]

    sys.setswitchinterval(1e-5)
    try:
        with ThreadPoolExecutor(8) as pool:
            for _ in range(3):
                found = list(pool.map(work, [make(inputs)] * 8, queries))
                close(found, [[each] * 3 for each in expected], 1e-12)
    finally:
        sys.setswitchinterval(interval)


def test_gradients_are_served_while_another_thread_exports(monkeypatch):
    predictor, query = covary.freeze(model(), gradients=True), torch.rand(3, 3)
    expected = predictor(query)
    monkeypatch.setattr(torch.onnx, "is_in_onnx_export", lambda: True)  # as it is for the whole process
    close(predictor(query), expected)


def test_threads_that_freeze_convert_and_export_leave_the_warning_filters_alone(tmp_path):
    source = written_for_gpytorch.Plain(torch.tensor(X), torch.tensor(Y))
    jobs = [lambda: frozen(None), lambda: covary.from_gpytorch(source), lambda: export(tmp_path / "gp.pt")]
    for job in jobs:  # an import may add a filter
        job()
    filters = list(warnings.filters)
    with ThreadPoolExecutor(3) as pool:
        for _ in range(4):
            list(pool.map(lambda job: job(), jobs))
            assert warnings.filters == filters
