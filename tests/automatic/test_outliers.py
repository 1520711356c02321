import pytest
import torch

from covary.automatic.outliers import wild_rows


@pytest.mark.parametrize("count", [20, 200, 20_000])
def test_only_the_planted_row_is_wild_at_any_scale(count):
    scores = torch.randn(count, generator=torch.Generator().manual_seed(count), dtype=torch.float64)
    assert not wild_rows(scores).any()
    scores[3] = -30
    assert wild_rows(1e-3 * scores).nonzero().flatten().tolist() == [3]


def test_at_most_one_row_in_twenty_is_wild():
    scores = torch.cat([torch.linspace(-1, 1, 90), 100 + torch.arange(10.0)])
    assert wild_rows(scores).nonzero().flatten().tolist() == [95, 96, 97, 98, 99]
