"""A covariance that a posterior keeps."""

import torch

from covary.covariance import Covariance


class Held(torch.nn.Module):
    """Its tensors are copied into buffers, so that they move, cast and export with the posterior."""

    def __init__(self, covariance: Covariance) -> None:
        super().__init__()
        for i, tensor in enumerate(covariance._tensors()):
            self.register_buffer(f"tensor_{i}", tensor.clone(memory_format=torch.contiguous_format))
        self.template, self.count = covariance, len(covariance._tensors())
        self.template = self.covariance()  # so that the original's tensors are let go

    def covariance(self) -> Covariance:
        return self.template._over([getattr(self, f"tensor_{i}") for i in range(self.count)])
