"""Leaks, each on the line that ends in `# leak`, and their corrected versions. All take ``x [4, 3]``."""

from dataclasses import dataclass

import numpy as np
import torch
from torch.utils.checkpoint import checkpoint

import covary

WEIGHTS = torch.tensor([1.0, 2.0, 3.0])


def factory(x):
    offset = torch.ones(3)  # leak
    return x + 2 * offset


def factory_mended(x):
    return x + 2 * x.new_ones(3) + torch.eye(3, device=x.device, dtype=x.dtype)[0] + torch.ones(3).to(x)


def matrix_product(x):
    rotation = torch.eye(3, dtype=x.dtype)  # leak
    return x @ rotation


def matrix_product_mended(x):
    with torch.device(x.device):
        return x @ torch.eye(3, dtype=x.dtype)


def from_numpy(x):
    scale = torch.from_numpy(np.arange(3.0))  # leak
    return x * scale


def from_numpy_mended(x):
    return (
        x
        * torch.from_numpy(np.arange(3.0)).type_as(x)
        * torch.as_tensor(np.ones(3), dtype=x.dtype, device=str(x.device))
    )


def old_constructor(x):
    noise = torch.FloatTensor(4, 3).normal_()  # leak
    return x + noise


def old_constructor_mended(x):
    return x + torch.randn_like(x) + x.new(4, 3).normal_()


def named_gpu(x):
    return x + torch.zeros(3, device="cuda", dtype=x.dtype)  # leak


def named_gpu_mended(x):
    zeros = torch.zeros(3, dtype=x.dtype)
    return x + (zeros if zeros.device == x.device else zeros.to(x.device))


def left_on_the_cpu(x):
    total = x.sum(0).cpu()  # leak
    return total * 2


def left_on_the_cpu_mended(x):
    return (x.sum(0).cpu() * 2).to(x.device)


def index(x):
    rows = torch.arange(2)  # leak
    return x.index_select(0, rows)


def index_mended(x):
    return x[torch.arange(2)] * torch.tensor(2.0)  # a GPU takes indices and scalars from the CPU


def global_tensor(x):
    return x * WEIGHTS  # leak


def global_tensor_mended(x):
    return x * WEIGHTS.to(x)


class Attribute(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.layer, self.mask = torch.nn.Linear(3, 3), torch.ones(3)

    def forward(self, x):
        return self.layer(x) * self.mask  # leak


class Buffer(Attribute):
    def __init__(self):
        super().__init__()
        self.register_buffer("mask", vars(self).pop("mask"))
        self.layer = torch.nn.Sequential(self.layer, torch.nn.BatchNorm1d(3), torch.nn.Dropout())


def default_dtype(x):
    ramp = torch.linspace(0, 1, 3, device=x.device)  # leak
    return x @ ramp


def default_dtype_mended(x):
    return x @ torch.linspace(0, 1, 3, device=x.device, dtype=x.dtype)


def narrowing(x):
    y = x.float()  # leak
    return y.exp() + x


def narrowing_mended(x):
    return (x.double().exp() + x).to(x.dtype)


def branch(x):
    if x.sum() > 0:  # leak
        return x
    return -x


def branch_mended(x):
    if not torch.jit.is_tracing() and x.isnan().any():
        raise ValueError
    return torch.where(x.sum() > 0, x, -x) if len(x) > 1 else x


def item(x):
    return x / x.abs().max().item()  # leak


def item_mended(x):
    return x / x.abs().max()


def through_numpy(x):
    y = np.sin(x.numpy())  # leak
    return x + x.new_tensor(y)


def through_numpy_mended(x):
    return x + x.sin()


def prior(x):
    normal = torch.distributions.Normal(torch.zeros(3), 1.0)  # leak
    return normal.log_prob(x)


def prior_mended(x):
    return torch.distributions.Normal(x.new_zeros(3), 1.0).log_prob(x) + torch.distributions.Normal(0, 1).log_prob(x)


class StrayMean(covary.models.ExactGP):
    def __init__(self):
        super().__init__(torch.rand(9, 3), torch.rand(9), covary.likelihoods.GaussianLikelihood())
        self.kernel = covary.kernels.RBFKernel()
        self.eval()

    def level(self, x):
        return torch.zeros(len(x))  # leak

    def forward(self, x):
        return covary.distributions.MultivariateNormal(self.level(x), self.kernel(x))


class OwnMean(StrayMean):
    def level(self, x):
        return x.new_zeros(x.shape[0])


def attention(x):
    future = torch.ones(4, 4, dtype=torch.bool).triu(1)  # leak
    return (x @ x.T).masked_fill(future, -torch.inf).softmax(-1) @ x


def attention_mended(x):
    past = torch.ones(4, 4, dtype=torch.bool, device=x.device).tril()
    return torch.nn.functional.scaled_dot_product_attention(x[None], x[None], x[None], attn_mask=past)


def positions(x):
    encoding = torch.zeros(4, 3)  # leak
    encoding[:, ::2] = torch.arange(4.0)[:, None].sin()
    return x + encoding


def positions_mended(x):
    encoding = torch.zeros(4, 3)
    encoding[:, ::2] = torch.arange(4.0)[:, None].sin()
    return x + encoding.type(x.type())


def class_weights(x):
    weights = torch.tensor([1.0, 2.0, 3.0])  # leak
    return torch.nn.CrossEntropyLoss(weights)(x, x.argmax(1))


def class_weights_mended(x):
    return torch.nn.CrossEntropyLoss(torch.tensor([1.0, 2.0, 3.0])).to(x)(x, x.argmax(1))


def new_layer(x):
    layer = torch.nn.Linear(3, 3)  # leak
    return layer(x)


def new_layer_mended(x):
    return torch.nn.LazyLinear(3, device=x.device, dtype=x.dtype)(torch.nn.Linear(3, 3).to(x)(x))


def out_argument(x):
    result = torch.empty(4, 3, dtype=x.dtype)  # leak
    return torch.exp(x, out=result)


def out_argument_mended(x):
    return torch.exp(x, out=torch.empty_like(x))


def transformed(x):
    return torch.func.vmap(torch.func.grad(lambda row: (row * torch.ones(3)).sum()))(x)  # leak


def transformed_mended(x):
    return torch.func.vmap(torch.func.grad(lambda row: (row * row.new_ones(3)).sum()))(x)


@dataclass
class Pair:
    first: torch.Tensor
    second: torch.Tensor


def yielded(x):
    yield Pair(x, torch.zeros(3))  # leak


def yielded_mended(x):
    yield Pair(x, x.new_zeros(3))


class Recurrent(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.layer = torch.nn.GRU(3, 2)

    def forward(self, x):
        state = torch.zeros(1, 2, dtype=x.dtype)  # leak
        return self.layer(x, state)


class Packed(Recurrent):
    def forward(self, x):
        return self.layer(torch.nn.utils.rnn.pack_padded_sequence(x[:, None], torch.tensor([3])))[1]


class PlainList(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = [torch.nn.Linear(3, 3)]

    def forward(self, x):
        return self.layers[0](x)  # leak


class Checkpointed(PlainList):
    def __init__(self):
        super().__init__()
        self.layers = torch.nn.ModuleList(self.layers)

    def forward(self, x):
        y = checkpoint(self.layers[0], x, use_reentrant=False)
        checkpoint(self.layers[0], y, use_reentrant=True).sum().backward()


class Backward(torch.nn.Module):
    class Function(torch.autograd.Function):
        @staticmethod
        def forward(context, x):
            return x.clone()

        @staticmethod
        def backward(context, gradient):
            return gradient * torch.ones(3)  # leak

    def __init__(self):
        super().__init__()
        self.weight = torch.nn.Parameter(torch.ones(3))

    def forward(self, x):
        (self.Function.apply(self.weight) * x).sum().backward()


class OwnBackward(Backward):
    class Function(Backward.Function):
        @staticmethod
        def backward(context, gradient):
            return gradient * torch.ones(3, device=gradient.device, dtype=gradient.dtype)


def gathered(x):
    return torch.tensor([x[0, 0], x[1, 1]], device=x.device, dtype=x.dtype)  # leak


def gathered_mended(x):
    return torch.stack([x[0, 0], x[1, 1]]) * x.new_tensor([x.shape[0], 2])


def accumulator(x):
    total = torch.zeros((), dtype=x.dtype)  # leak
    total += x.sum()
    return total


def accumulator_mended(x):
    total = x.sum()
    total += torch.zeros((), dtype=x.dtype)
    return total


class StrayKernel(covary.kernels.Kernel):
    def forward(self, x1, x2, diag=False, **options):
        return x1.square().sum(-1) if diag else x1 @ torch.eye(3) @ x2.mT  # leak


class OwnKernel(covary.kernels.Kernel):
    def forward(self, x1, x2, diag=False, **options):
        return x1.square().sum(-1) if diag else x1 @ x2.mT


CASES = {
    "device": [
        *("factory", "matrix_product", "from_numpy", "old_constructor", "named_gpu", "left_on_the_cpu", "index"),
        *("global_tensor", "through_numpy", "prior", ("Attribute", "Buffer"), ("StrayMean", "OwnMean")),
        *("attention", "positions", "class_weights", "new_layer", "out_argument", "transformed", "yielded"),
        *(("Recurrent", "Packed"), ("PlainList", "Checkpointed"), ("Backward", "OwnBackward")),
        *("accumulator", ("StrayKernel", "OwnKernel")),
    ],
    "dtype": ["default_dtype", "narrowing"],
    "branch": ["branch", "item", "gathered"],
}
