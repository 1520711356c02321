"""The contents of `leaky` as modules to inspect, and the lines on which they leak."""

import inspect

import torch

from support import leaky


def subject(name):
    found = getattr(leaky, name)
    return found() if inspect.isclass(found) else found


def marked_line(name):
    lines, start = inspect.getsourcelines(getattr(leaky, name))
    return next(start + i for i, line in enumerate(lines) if line.endswith("# leak\n"))


class Calling(torch.nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, x):
        return self.function(x)
