"""Exports a potential with its forces, and runs molecular dynamics on it with NumPy alone.

Needs: pip install 'ort-ext[torch]'
"""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

import ort_ext
import ort_ext.torch

Array = np.ndarray[Any, Any]
CUTOFF, TIME_STEP = 2.5, 0.002


class Potential(nn.Module):
    """Lennard-Jones, and an untrained network that gives an atom an energy for its neighbours."""

    def __init__(self) -> None:
        super().__init__()
        self.filters = nn.Sequential(nn.Linear(16, 32), nn.SiLU(), nn.Linear(32, 32))
        self.readout = nn.Sequential(nn.Linear(32, 32), nn.SiLU(), nn.Linear(32, 1))
        self.register_buffer("centres", torch.linspace(0.8, CUTOFF, 16))

    def forward(self, positions: Tensor, pairs: Tensor) -> tuple[Tensor, Tensor]:
        positions.requires_grad_()
        distance = (positions[pairs[0]] - positions[pairs[1]]).norm(dim=1, keepdim=True)
        fade = (1 - (distance / CUTOFF) ** 2) ** 3
        messages = self.filters(torch.exp(-8 * (distance - self.centres) ** 2)) * fade
        surroundings = messages.new_zeros(positions.size(0), 32).index_add(0, pairs[1], messages)
        energy = (2 * (distance**-6 - 1) * distance**-6 * fade).sum()
        energy = energy + self.readout(surroundings).sum()
        (slope,) = torch.autograd.grad(energy, positions)
        return energy, -slope


def lattice(side: int) -> Array:
    return 1.15 * np.indices([side] * 3, float).reshape(3, -1).T.copy()


def neighbours(positions: Array) -> Array:
    distances = np.linalg.norm(positions[:, None] - positions, axis=2)
    return np.array(np.nonzero((distances > 0) & (distances < CUTOFF)))


def export(path: Path) -> None:
    example = tuple(map(torch.from_numpy, (lattice(2), neighbours(lattice(2)))))
    ort_ext.torch.export(
        Potential().double().eval(),
        example,
        path,
        dynamic_shapes={"positions": {0: "atoms"}, "pairs": {1: "pairs"}},
        external_data=False,
        verbose=False,
    )


def simulate(path: Path, steps: int) -> Iterator[tuple[float, float]]:
    """Velocity Verlet on atoms of mass 1. Gives the potential and kinetic energy of each step."""
    session = ort_ext.create_session(path)

    def evaluate(positions: Array) -> Any:
        return session.run(None, {"positions": positions, "pairs": neighbours(positions)})

    positions = lattice(4)
    velocities = 0.5 * np.random.default_rng(0).standard_normal(positions.shape)
    _, forces = evaluate(positions)
    for _ in range(steps):
        velocities += TIME_STEP / 2 * forces
        positions += TIME_STEP * velocities
        energy, forces = evaluate(positions)
        velocities += TIME_STEP / 2 * forces
        yield float(energy), float((velocities**2).sum() / 2)


def main() -> None:
    torch.manual_seed(0)
    export(path := Path("potential.onnx"))
    potential, kinetic = np.array(list(simulate(path, 500))).T
    print(f"the kinetic energy moved by {np.ptp(kinetic):.3g}")
    print(f"the total energy moved by {np.ptp(potential + kinetic):.3g}")


if __name__ == "__main__":
    main()
