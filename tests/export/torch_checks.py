"""Exporting a function of tensors and comparing it with eager torch."""

import torch

import ort_ext.torch
from tests.export.checks import Exported

ANY = torch.export.Dim.DYNAMIC


class Function(torch.nn.Module):
    """An export takes seconds, so one function returns many labelled forms."""

    def __init__(self, function, *layers):
        super().__init__()
        self.function, self.layers = function, torch.nn.ModuleList(layers)
        self.eval()

    def forward(self, *inputs):
        return self.function(*self.layers, *inputs)


def check_export(cpu, module, samples, dynamic_axes=None, rtol=1e-4, atol=1e-5, **options):
    """Exports on the first sample, and checks all. `dynamic_axes` has one list for each input."""
    shapes = dynamic_axes and (tuple(dict.fromkeys(axes, ANY) for axes in dynamic_axes),)
    program = ort_ext.torch.export(
        module, samples[0], dynamic_shapes=shapes, verbose=False, **options
    )
    exported = Exported(program.model_proto, cpu)
    for inputs in samples:
        with torch.no_grad():
            exported.check(inputs, module(*inputs), rtol, atol)
    return exported
