"""torch's quantized embeddings against FBGEMM."""

import pytest

torch = pytest.importorskip("torch")

from torch.ao import quantization  # noqa: E402

from tests.export.checks import our_nodes  # noqa: E402
from tests.export.torch_checks import Function, check_export  # noqa: E402

pytestmark = pytest.mark.frameworks
SCHEMES = {
    8: quantization.float_qparams_weight_only_qconfig,
    4: quantization.float_qparams_weight_only_qconfig_4bit,
}


def quantized(layer, bits):
    layer.qconfig = SCHEMES[bits]
    return getattr(torch.ao.nn.quantized, type(layer).__name__).from_float(layer)


@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::UserWarning")
@pytest.mark.parametrize("bits", SCHEMES)
def test_modules_and_operators(cpu, bits):
    torch.manual_seed(0)
    name = {8: "embedding_bag_byte", 4: "embedding_bag_4bit"}[bits]
    packed = getattr(torch.ops.quantized, f"{name}_prepack")(torch.randn(20, 16))
    operator = getattr(torch.ops.quantized, f"{name}_rowwise_offsets")
    mapping = torch.arange(20, dtype=torch.int32).flip(0).masked_fill(torch.arange(20) % 3 == 0, -1)

    def forms(bag, table, indices, offsets, weights):
        return {
            "bag": bag(indices, offsets),
            "weighted": bag(indices, offsets, weights),
            "rows": table(indices),
            "operator": operator(packed, indices, offsets, include_last_offset=False),
            "pruned": operator(
                packed, indices, offsets, pruned_weights=True, compressed_indices_mapping=mapping
            ),
        }

    def sample(bags):
        starts = torch.tensor([0, 0, *range(2, 2 * bags - 2, 2)])
        return (
            torch.randint(20, (3 * bags,)),
            torch.cat([starts, torch.tensor([3 * bags])]),
            torch.randn(3 * bags),
        )

    layers = (
        torch.nn.EmbeddingBag(20, 16, mode="sum", include_last_offset=True),
        torch.nn.Embedding(20, 16),
    )
    # torch's own Embedding misreads a table of 4 bits.
    module = Function(forms, *map(quantized, layers, [bits, 8]))
    model = check_export(cpu, module, [sample(3), sample(11)], [[0]] * 3).model
    assert our_nodes(model)["QuantizedBag"] == 5
    assert isinstance(module.layers[0], torch.ao.nn.quantized.EmbeddingBag)
