"""The base of kernels that need all of a point's features at once."""

from typing import Any

from torch import Tensor

from covary._runtime.checks import require_one_device
from covary.covariance import Covariance
from covary.kernels.base import Kernel


class Joint(Kernel):
    """A kernel that has no meaning for one feature at a time. A subclass defines `_of_points`."""

    def _of_points(self, left: Tensor, right: Tensor | None, params: dict[str, Any]) -> Covariance:
        raise NotImplementedError

    def _not_by_feature(self) -> NotImplementedError:
        return NotImplementedError(
            f"{type(self).__name__} cannot be split by feature with last_dim_is_batch.\n"
            "Make one kernel for each group of features with active_dims, and add or multiply them."
        )

    def build_covariance(self, left: Tensor, right: Tensor | None, params: dict[str, Any]) -> Covariance:
        if params.get("last_dim_is_batch"):
            raise self._not_by_feature()
        require_one_device({"the inputs": left, "the kernel's parameters": next(self.parameters(), left)})
        return self._of_points(left, right, params)
