"""A ``torch.nn.Module`` whose parameters can have constraints and priors."""

from covary.module.base import AddedLossTerm, Attribute, Constrained, Module, without_graph
from covary.module.base import RandomModuleMixin as RandomModuleMixin

__all__ = ["AddedLossTerm", "Attribute", "Constrained", "Module", "without_graph"]
