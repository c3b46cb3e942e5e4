"""What the modules of models share. Needs torch."""

import dataclasses
import itertools

from torch import Tensor, nn

Inputs = tuple[Tensor, ...]


@dataclasses.dataclass(frozen=True)
class Workload:
    """A model is exported on `example`, and timed on `timed`."""

    module: nn.Module
    example: Inputs
    timed: Inputs


def mlp(*widths: int, activation: type[nn.Module] = nn.ReLU) -> nn.Sequential:
    steps = [(nn.Linear(*pair), activation()) for pair in itertools.pairwise(widths)]
    return nn.Sequential(*itertools.chain(*steps))[:-1]
