"""Kernels over latitude and longitude."""

import math
from typing import Any

import torch
from torch import Tensor

from covary._runtime.capture import capturing, unwrapped
from covary._runtime.speculation import read_flag
from covary._runtime.tensors import exact_constant
from covary.covariance import Covariance, as_covariance
from covary.errors import OutOfBoundsError, ShapeError
from covary.kernels.base import Kernel, require_all_features

_EARTH_RADIUS = 6371.0088  # the mean one, in kilometers


class SphereKernel(Kernel):
    r"""A kernel of the chordal distance between places, given as (latitude, longitude) in degrees.

    $$k(x, x') = k_\text{base}(g(x), g(x')), \qquad
    g(\phi, \lambda) = r \, (\cos\phi \cos\lambda, \cos\phi \sin\lambda, \sin\phi)$$

    Any base kernel stays positive definite, which few do with the great-circle distance. The chord is shorter than the
    arc by 0.1% at 1,000 km. There is no seam at the poles, or at any longitude.

    Args:
        base_kernel: It sees points in space, so its one lengthscale is in kilometers.
        radius: r. The default is the Earth's. Another changes the unit of the lengthscale.
        **kwargs: The arguments of `Kernel`. ``active_dims`` names the columns of the latitude and the longitude.

    Examples:
        >>> from covary.kernels import MaternKernel
        >>> kernel = SphereKernel(MaternKernel(0.5).initialize(lengthscale=100.0))
        >>> places = torch.tensor([[0.0, 179.5], [0.0, -179.5]])  # 111 km apart
        >>> round(kernel(places).to_dense()[0, 1].item(), 2)
        0.33
    """

    _covary_lazy_forward = True

    def __init__(self, base_kernel: Kernel, radius: float = _EARTH_RADIUS, **kwargs: Any) -> None:
        if not isinstance(base_kernel, Kernel):
            raise TypeError(f"SphereKernel takes a kernel from covary, such as MaternKernel(), not {base_kernel!r}.")
        parts = base_kernel, *base_kernel.sub_kernels()
        if any(part.active_dims is not None or (part.ard_num_dims or 1) > 1 for part in parts):
            raise ValueError(
                "The base kernel sees points in space, where active_dims and ard_num_dims mean nothing.\n"
                "Give active_dims to the SphereKernel, and multiply it by a kernel of any other columns."
            )
        if not 0 < radius < math.inf:
            raise ValueError(f"radius must be positive, not {radius}.")
        super().__init__(**kwargs)
        self.base_kernel, self.radius = base_kernel, float(radius)

    def num_outputs_per_input(self, x1: Tensor, x2: Tensor) -> Any:
        return self.base_kernel.num_outputs_per_input(self.embedding(x1), self.embedding(x2))

    def embedding(self, x: Tensor) -> Tensor:
        """g, from ``x [..., n, 2]`` in degrees to ``[..., n, 3]``."""
        if not capturing():
            self._covary_require_places(x)
        x = x if x.is_floating_point() else x.to(self.dtype)
        angles = x * exact_constant(math.pi / 180, x)
        latitude, longitude = angles[..., :1], angles[..., 1:]
        ring = latitude.cos()
        unit = torch.cat([ring * longitude.cos(), ring * longitude.sin(), latitude.sin()], -1)
        return unit * exact_constant(self.radius, x)

    def _covary_require_places(self, x: Tensor) -> None:
        if x.shape[-1] != 2:
            raise ShapeError(
                f"SphereKernel takes latitude and longitude, but got {x.shape[-1]} features.\n"
                "Name their two columns with active_dims."
            )
        # Only data are checked. An inducing point or an optimizer may cross a pole, and comes down on the far side.
        if self.training and not x.requires_grad and read_flag(unwrapped(x[..., 0].abs() > 90).any(), usually=False):
            raise OutOfBoundsError(
                f"A latitude is at most 90 degrees from the equator, but one is {unwrapped(x[..., 0].abs()).max():g}.\n"
                "The latitude comes first. To swap the columns, pass active_dims=[1, 0]."
            )

    def build_covariance(self, left: Tensor, right: Tensor | None, params: dict[str, Any]) -> Covariance:
        require_all_features(self, left, params)
        other = None if right is None else self.embedding(right)
        return as_covariance(self.base_kernel(self.embedding(left), other, **params))
