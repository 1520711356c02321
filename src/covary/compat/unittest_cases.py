"""``gpytorch.test`` under the switch: the mixins from which other packages' ``unittest`` cases derive."""

import pickle
from typing import Any

import torch
from torch import Tensor


def approx_equal(self: Tensor, other: Tensor, epsilon: float = 1e-4) -> bool:
    """Whether no two entries are more than ``epsilon`` apart."""
    return bool((self - other).abs().max() <= epsilon)


class BaseTestCase:
    """Adds ``assertAllClose``, and lets ``assertEqual`` compare tensors."""

    def assertAllClose(
        self, tensor1: Tensor, tensor2: Tensor, rtol: float = 1e-4, atol: float = 1e-5, equal_nan: bool = False
    ) -> None:
        torch.testing.assert_close(tensor1, tensor2, rtol=rtol, atol=atol, equal_nan=equal_nan)

    def assertEqual(self, item1: Any, item2: Any, msg: Any = None) -> None:
        both = isinstance(item1, Tensor) and isinstance(item2, Tensor)
        if not (torch.equal(item1, item2) if both else item1 == item2):
            raise AssertionError(msg or f"{item1!r} != {item2!r}")


class BaseKernelTestCase(BaseTestCase):
    """Checks a kernel's features, batches and copies. Define ``create_kernel_no_ard``, and ``create_kernel_ard``."""

    def create_kernel_no_ard(self, **kwargs: Any) -> Any:
        raise NotImplementedError

    def create_kernel_ard(self, num_dims: int, **kwargs: Any) -> Any:
        raise NotImplementedError

    def create_data_no_batch(self) -> Tensor:
        return torch.randn(50, 10)

    def create_data_single_batch(self) -> Tensor:
        return torch.randn(2, 3, 2)

    def create_data_double_batch(self) -> Tensor:
        return torch.randn(3, 2, 50, 2)

    def _covary_agree(self, first: Any, second: Any) -> None:
        self.assertAllClose(first.to_dense(), second.to_dense(), rtol=1e-3, atol=5e-4)

    def _covary_sees_only(self, columns: list[int]) -> None:
        x = self.create_data_no_batch()
        self._covary_agree(
            self.create_kernel_no_ard(active_dims=columns)(x), self.create_kernel_no_ard()(x[:, columns])
        )

    def _covary_keeps_members_apart(self, kernel: Any, x: Tensor) -> None:
        """A batch of points gives what each member gives alone, and ``diag=True`` gives the diagonal."""
        whole, each = kernel(x).to_dense(), x.flatten(0, -3)
        alone = torch.stack([kernel(points).to_dense() for points in each])
        self._covary_agree(whole, alone.reshape(whole.shape))
        self._covary_agree(kernel(x, diag=True), whole.diagonal(dim1=-2, dim2=-1))

    def _covary_indexes(self, batch: tuple[int, ...], x: Tensor, index: Any) -> None:
        kernel = self.create_kernel_no_ard(batch_shape=torch.Size(batch))
        self._covary_agree(kernel(x).to_dense()[index], kernel.expand_batch(x.shape[:-2])[index](x[index]))

    def _covary_broadcasts(self, kernel: Any) -> None:
        x = self.create_data_double_batch()
        self._covary_agree(kernel(x, diag=True), kernel(x).to_dense().diagonal(dim1=-2, dim2=-1))

    def test_active_dims_list(self) -> None:
        self._covary_sees_only([0, 2, 4, 6])

    def test_active_dims_range(self) -> None:
        self._covary_sees_only(list(range(3, 9)))

    def test_no_batch_kernel_single_batch_x_no_ard(self) -> None:
        self._covary_keeps_members_apart(self.create_kernel_no_ard(), self.create_data_single_batch())

    def test_single_batch_kernel_single_batch_x_no_ard(self) -> None:
        kernel = self.create_kernel_no_ard(batch_shape=torch.Size())
        self._covary_keeps_members_apart(kernel, self.create_data_single_batch())

    def test_no_batch_kernel_double_batch_x_no_ard(self) -> None:
        self._covary_keeps_members_apart(self.create_kernel_no_ard(), self.create_data_double_batch())

    def test_no_batch_kernel_double_batch_x_ard(self) -> None:
        if self._covary_has_ard():
            self._covary_keeps_members_apart(self.create_kernel_ard(num_dims=2), self.create_data_double_batch())

    def test_smoke_double_batch_kernel_double_batch_x_no_ard(self) -> None:
        self._covary_broadcasts(self.create_kernel_no_ard(batch_shape=torch.Size([3, 2])))

    def test_smoke_double_batch_kernel_double_batch_x_ard(self) -> None:
        if self._covary_has_ard():
            self._covary_broadcasts(self.create_kernel_ard(num_dims=2, batch_shape=torch.Size([3, 2])))

    def _covary_has_ard(self) -> bool:
        return type(self).create_kernel_ard is not BaseKernelTestCase.create_kernel_ard

    def test_kernel_getitem_single_batch(self) -> None:
        self._covary_indexes((2,), self.create_data_single_batch(), 1)

    def test_kernel_getitem_double_batch(self) -> None:
        self._covary_indexes((3, 2), self.create_data_double_batch(), (0, 1))

    def test_kernel_getitem_broadcast(self) -> None:
        self._covary_indexes((2,), self.create_data_double_batch(), (torch.tensor([2, 0]), torch.tensor([0, 1])))

    def test_kernel_pickle_unpickle(self) -> None:
        kernel, x = self.create_kernel_no_ard(), self.create_data_single_batch()
        self._covary_agree(pickle.loads(pickle.dumps(kernel))(x), kernel(x))

    def test_kernel_dtype_device(self) -> None:
        kernel = self.create_kernel_no_ard()
        for parameter in kernel.double().parameters():
            self.assertEqual((kernel.dtype, kernel.device), (torch.float64, parameter.device))
