"""Models that differentiate in `forward`, against eager torch and finite differences."""

import importlib.util

import numpy as np
import pytest

torch = pytest.importorskip("torch")
pytest.importorskip("torch_geometric")

import ort_ext.torch  # noqa: E402
from benchmarks import potential_models as potentials  # noqa: E402
from tests.export.checks import Exported  # noqa: E402
from tests.export.torch_checks import ANY, Function  # noqa: E402

pytestmark = [pytest.mark.frameworks, pytest.mark.filterwarnings("ignore")]
F = torch.nn.functional
TOLERANCES = {torch.float32: 1e-4, torch.float64: 1e-10}
SIZES = [(7, 4), (40, 9), (3, 1)]


@pytest.fixture(params=TOLERANCES, ids=str)
def dtype(request):
    torch.manual_seed(0)
    torch.set_default_dtype(request.param)
    yield request.param
    torch.set_default_dtype(torch.float32)


def export_and_check(cpu, module, samples, axes=(0, 0, 1)):
    """Errors count against the largest value of each output."""
    shapes = tuple({} if axis is None else {axis: ANY} for axis in axes)
    shapes = (shapes,) if isinstance(module, Function) else shapes
    program = ort_ext.torch.export(module.eval(), samples[0], dynamic_shapes=shapes, verbose=False)
    exported = Exported(program.model_proto, cpu)
    for inputs in samples:
        feeds = {
            x.name: y.numpy() for x, y in zip(program.model_proto.graph.input, inputs, strict=True)
        }
        expected = module(*(x.clone() for x in inputs))
        for name, session in exported.sessions.items():
            for at, (actual, wanted) in enumerate(
                zip(session.run(None, feeds), expected, strict=True)
            ):
                assert actual.shape == wanted.shape
                bound = TOLERANCES[wanted.dtype] * float(wanted.abs().max())
                np.testing.assert_allclose(
                    actual, wanted.detach(), 0, bound, err_msg=f"output {at} in {name}"
                )
    return exported


def check_potential(cpu, energy):
    samples = [potentials.atoms(*size) for size in SIZES]
    session = export_and_check(cpu, potentials.WithForces(energy), samples).sessions["library"]
    positions, *others = (x.numpy() for x in samples[1])
    if positions.dtype == np.float64:
        names, step = (
            [x.name for x in session.get_inputs()],
            np.random.default_rng(0).normal(0, 1e-6, (40, 3)),
        )
        (forces, _), (_, ahead), (_, behind) = (
            session.run(None, dict(zip(names, [x, *others], strict=True)))
            for x in (positions, positions + step, positions - step)
        )
        np.testing.assert_allclose((behind - ahead) / 2, (forces * step).sum(), rtol=1e-5)


@pytest.mark.parametrize("name", ["SchNet", "PaiNN"])
def test_forces(cpu, dtype, name):
    sizes = {"hidden_channels": 16, "num_filters": 24, "num_interactions": 2}
    check_potential(
        cpu, potentials.SchNet(**sizes) if name == "SchNet" else potentials.PaiNN(32, 2)
    )


def pair_energy(layer, offsets):
    distance = offsets.norm(dim=1, keepdim=True)
    return (layer(torch.cat([distance, offsets / distance], 1)).tanh() * torch.exp(-distance)).sum()


def test_stress_by_a_strain(cpu, dtype):
    def forward(layer, positions, edges, cell):
        positions.requires_grad_()
        strain = torch.zeros_like(cell, requires_grad=True)
        moved = positions + positions @ (strain + strain.T) / 2
        energy = pair_energy(layer, moved[edges[0]] - moved[edges[1]])
        slope, virial = torch.autograd.grad(
            [energy], [positions, strain], [torch.ones_like(energy)]
        )
        volume = (cell[0] * torch.linalg.cross(cell[1], cell[2])).sum().abs()
        return energy, -slope, virial / volume

    samples = [
        (*potentials.atoms(*size)[::2], 5 * torch.eye(3) + torch.rand(3, 3)) for size in SIZES
    ]
    export_and_check(cpu, Function(forward, torch.nn.Linear(4, 8)), samples, (0, 1, None))


def test_functional_gradient(cpu, dtype):
    def forward(layer, positions, edges):
        return (
            torch.func.grad(lambda x: pair_energy(layer, x[edges[0]] - x[edges[1]]))(positions),
        )

    samples = [potentials.atoms(*size)[::2] for size in SIZES]
    export_and_check(cpu, Function(forward, torch.nn.Linear(4, 8)), samples, (0, 1))


def test_derivatives_of_layers_and_activations(cpu, dtype):
    ours, coupling = ort_ext.torch, torch.randn(4, 2, 3) * (torch.rand(4, 2, 3) < 0.5)

    def forward(x, ids):
        x.requires_grad_()
        values = [
            *(f(x) for f in (F.gelu, F.silu, F.softplus, F.leaky_relu, F.elu, F.mish, F.relu)),
            *(f(x) for f in (torch.erf, torch.cos, torch.atan, ours.lisht, ours.rational_tanh)),
            torch.acos(x.tanh() / 2) + torch.atan2(x, x.roll(1, 1)),
            ours.snake(x, x.new_full((8,), 0.7)),
            ours.sparsemax(x),
            F.layer_norm(x, (8,)) + x.softmax(1),
            ours.segment_softmax(x, ids, 3),
            *(ours.segment_reduce(x, ids, 3, kind) for kind in ("sum", "mean", "max")),
            torch.einsum("za,zb,abc->zc", x[:, :4], x[:, 5:7], coupling),
            torch.tensordot(x.view(-1, 2, 4), coupling, ([1, 2], [1, 0])),
        ]
        return [torch.autograd.grad(y.pow(3).sum(), x, retain_graph=True)[0] for y in values]

    samples = [(torch.randn(rows, 8), torch.arange(rows) % 3) for rows in (5, 31)]
    export_and_check(cpu, Function(forward), samples, (0, 0))


def test_volumes_products_and_distances(cpu, dtype):
    def forward(x):
        x.requires_grad_()
        values = [
            torch.linalg.det(x[:, :3, :3]) + x[:, :2, 2:].det() + torch.det(x[:, :1, :1]),
            x.relu().prod(1) + torch.prod(x, dim=-1, keepdim=True).sum(1),
            torch.cdist(x[:, 0], x[:, 0]) + torch.cdist(x[:, 0], x[:, 1], p=1),
            x[:, 0, 0] * x.detach().float().det().sign(),
        ]
        return [torch.autograd.grad(y.pow(3).sum(), x, retain_graph=True)[0] for y in values]

    export_and_check(cpu, Function(forward), [(torch.randn(n, 4, 4),) for n in (5, 9)], (0,))


def test_einsum_of_three_keeps_its_sizes_dynamic(cpu):
    weights = torch.randn(4, 4, 3)
    module = Function(lambda x: (torch.einsum("za,zb,abc->zc", x, x, weights),))
    export_and_check(cpu, module, [(torch.randn(rows, 4),) for rows in (7, 20)], (0,))


def test_small_guard_survives(cpu):
    module = Function(lambda x: ((x * x + 1e-8).rsqrt(), x * 1.000001 - x))
    export_and_check(cpu, module, [(torch.tensor([0.0, 1, 2], dtype=torch.float64),)], (0,))


def test_model_and_example_are_left_as_they_were():
    module, example = potentials.WithForces(potentials.PaiNN(8, 1)).eval(), potentials.atoms(5, 2)
    ort_ext.torch.export(module, example, verbose=False)
    assert "forward" not in vars(module) and not example[0].requires_grad
    assert all(x.grad is None and x.requires_grad for x in module.parameters())
    assert module(*example)[0].shape == (5, 3)


@pytest.mark.slow
@pytest.mark.parametrize(("package", "name"), [("mace", "Mace"), ("schnetpack", "SchnetpackPaiNN")])
def test_real_package(cpu, dtype, package, name):
    if not importlib.util.find_spec(package):
        pytest.skip(f"{package} is not installed")
    torch.set_default_dtype(torch.float32)  # schnetpack can be built in no other.
    energy = getattr(potentials, name)(16)
    torch.set_default_dtype(dtype)
    check_potential(cpu, energy.to(dtype))


@pytest.mark.slow
def test_dimenet(cpu, dtype):
    samples = [potentials.with_triplets(*potentials.atoms(*size)) for size in SIZES[:2]]
    export_and_check(cpu, potentials.DimeNetForces(), samples, (0, 0, 1, 1))
