"""What ONNX Runtime has only in float32 is written in float64, to float64's accuracy."""

import onnx_ir as ir
import pytest
import torch
from support.exporters import in_runtime
from torch import nn

from covary.deploy.blocks import Blocks
from covary.deploy.formats import quietly
from covary.deploy.formats.base import Signature
from covary.deploy.formats.onnx_float64 import float32_only
from covary.deploy.formats.onnx_graph import translated

pytestmark = pytest.mark.slow

ELEMENTWISE = "acos acosh asin asinh atan atanh cosh sinh tan erf erfc expm1 log1p log10 log2 sinc deg2rad rad2deg"
ACTIVATIONS = """CELU ELU GELU Hardshrink Hardsigmoid Hardswish Hardtanh LeakyReLU LogSigmoid Mish PReLU RReLU ReLU6
SELU SiLU Softplus Softshrink Softsign Tanhshrink"""


class Each(nn.Module):
    def __init__(self, functions):
        super().__init__()
        self.functions, self.parts = functions, nn.ModuleList(f for f in functions if isinstance(f, nn.Module))
        self.double().eval().requires_grad_(False)

    def forward(self, x):
        return tuple(function(x) for function in self.functions)


def assert_accurate(functions, x, tolerance=1e-13):
    """Returns the graph's operators."""
    module, names = Each(functions), [f"y{i}" for i in range(len(functions))]
    with quietly():
        model = translated(module, Signature((x[:3],), {"x": ("n", *x.shape[1:])}, names, "", Blocks(), "", "", ()))
    found = in_runtime(ir.to_proto(model).SerializeToString())(x)
    for function, got, want in zip(functions, found, module(x), strict=True):
        torch.testing.assert_close(got, want, rtol=tolerance, atol=tolerance / 10, equal_nan=True, msg=f"{function}")
    return {node.op_type for node in model.graph}


def test_elementwise_functions_and_activations():
    size = torch.cat([torch.logspace(-12, 2.5, 200), torch.linspace(0, 1, 101), torch.linspace(1, 8, 99)]).double()
    functions = [getattr(torch, name) for name in ELEMENTWISE.split()]
    functions += [getattr(nn, name)() for name in ACTIVATIONS.split()]
    functions += [nn.GELU("tanh"), nn.Softplus(1.3, 7), nn.ELU(0.3), torch.special.ndtr, torch.special.log_ndtr]
    functions += [lambda x: torch.atan2(x, 0.3 - x.flip(-1)), lambda x: torch.logaddexp(x, -x)]
    assert not assert_accurate(functions, torch.cat([size, -size]).reshape(-1, 2)) & float32_only(20)


def test_convolutions_pools_and_norms():
    functions = [
        nn.Conv2d(4, 6, (3, 2), stride=(2, 1), padding=(1, 0), dilation=(1, 2), groups=2),
        nn.Conv2d(4, 2, 3, padding="same", bias=False),
        nn.Sequential(nn.Flatten(2), nn.Conv1d(4, 3, 5, padding=2)),
        nn.AvgPool2d(2),
        nn.AvgPool2d(3, 2, 1, ceil_mode=True),
        nn.AvgPool2d(3, 2, 1, count_include_pad=False),
        nn.AdaptiveAvgPool2d(1),
        nn.GroupNorm(2, 4),
        nn.InstanceNorm2d(4, affine=True),
        nn.PReLU(4),
    ]
    assert not assert_accurate(functions, torch.randn(5, 4, 7, 8, dtype=torch.float64)) & float32_only(20)


def test_distances_and_a_squeeze_that_does_nothing():
    others = torch.randn(4, 3, dtype=torch.float64)
    functions = [lambda x, p=p: torch.cdist(x, others, p) for p in (0, 1, 1.5, 2, torch.inf)]
    assert_accurate([*functions, lambda x: (2 * x).squeeze(-1)], torch.randn(5, 3, dtype=torch.float64))


def test_any_other_operator_computes_in_float32():
    assert_accurate([nn.ConvTranspose1d(2, 3, 2)], torch.randn(5, 2, 4, dtype=torch.float64), tolerance=1e-5)
