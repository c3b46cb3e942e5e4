"""Recommenders in the forms in which they are served. Needs torch.

Each has a method `sample`, which makes its arguments for a batch of any size.
"""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor, nn
from torch.nn import functional

from benchmarks.workloads import Inputs, mlp

TABLES, ROWS, DENSE = 26, 20_000, 13


def _tables(make: Callable[[], nn.Module], count: int = TABLES) -> nn.ModuleList:
    tables = nn.ModuleList(make() for _ in range(count))
    for weight in tables.parameters():
        weight.data *= 0.2
    return tables


def jagged(batch: int, mean_length: int, rows: int) -> tuple[Tensor, Tensor]:
    """Ids, and the offset of each bag."""
    lengths = torch.randint(2 * mean_length + 1, (batch,))
    lengths[0] += 2
    return torch.randint(rows, (int(lengths.sum()),)), lengths.cumsum(0) - lengths


def padded(batch: int, length: int, rows: int) -> Tensor:
    """Ids from 1, which 0 pads. A row may be all padding."""
    is_kept = torch.arange(length) < torch.randint(length + 1, (batch, 1))
    return torch.randint(1, rows, (batch, length)) * is_kept


class Dlrm(nn.Module):
    """One id for each table."""

    WIDTH = 32
    pairs: Tensor

    def __init__(self, make: Callable[[], nn.Module] = lambda: nn.Embedding(ROWS, 32)) -> None:
        super().__init__()
        self.tables, self.bottom = _tables(make), mlp(DENSE, 128, self.WIDTH)
        self.register_buffer("pairs", torch.tril_indices(TABLES + 1, TABLES + 1, -1))
        self.top = mlp(self.WIDTH + self.pairs.size(1), 256, 64, 1)

    def pooled(self, *ids: Tensor) -> Sequence[Tensor]:
        return [table(ids[0][:, at]) for at, table in enumerate(self.tables)]

    def forward(self, dense: Tensor, *ids: Tensor) -> Tensor:
        x = self.bottom(dense).relu()
        features = torch.cat([x, *self.pooled(*ids)], 1).view(x.size(0), -1, self.WIDTH)
        products = torch.bmm(features, features.transpose(1, 2))[:, self.pairs[0], self.pairs[1]]
        return torch.sigmoid(self.top(torch.cat([x, products], 1)))

    def sample(self, batch: int) -> Inputs:
        return torch.randn(batch, DENSE), torch.randint(ROWS, (batch, TABLES))


class MultiHotDlrm(Dlrm):
    """Bags of about 20 ids."""

    def __init__(self) -> None:
        super().__init__(lambda: nn.EmbeddingBag(ROWS, self.WIDTH, mode="sum"))

    def pooled(self, *ids: Tensor) -> Sequence[Tensor]:
        return [table(ids[at + 1], ids[0][at]) for at, table in enumerate(self.tables)]

    def sample(self, batch: int) -> Inputs:
        ids, offsets = zip(*(jagged(batch, 20, ROWS) for _ in self.tables), strict=True)
        return torch.randn(batch, DENSE), torch.stack(offsets), *ids


class FixedHotDlrm(Dlrm):
    """Exactly 20 ids for each table, which is the usual way around EmbeddingBag."""

    def pooled(self, *ids: Tensor) -> Sequence[Tensor]:
        return [table(ids[0][at]).sum(1) for at, table in enumerate(self.tables)]

    def sample(self, batch: int) -> Inputs:
        return torch.randn(batch, DENSE), torch.randint(ROWS, (TABLES, batch, 20))


class Dcn(nn.Module):
    """DCN V2, with cross layers of low rank."""

    def __init__(self, width: int = 16, rank: int = 64) -> None:
        super().__init__()
        size = TABLES * width + DENSE
        self.tables, self.deep = _tables(lambda: nn.Embedding(ROWS, width)), mlp(size, 256, 64, 1)
        self.crosses = nn.ModuleList(
            nn.Sequential(nn.Linear(size, rank, bias=False), nn.Linear(rank, size))
            for _ in range(3)
        )

    def forward(self, dense: Tensor, ids: Tensor) -> Tensor:
        x = first = torch.cat([dense, *(t(ids[:, at]) for at, t in enumerate(self.tables))], 1)
        for cross in self.crosses:
            x = first * cross(x) + x
        return torch.sigmoid(self.deep(x))

    sample = Dlrm.sample


class DeepFm(nn.Module):
    """One table holds all the fields, each from an offset of its own."""

    FIELDS, ROWS = 39, 10_000
    starts: Tensor

    def __init__(self, width: int = 16) -> None:
        super().__init__()
        self.register_buffer("starts", torch.arange(self.FIELDS) * self.ROWS)
        (self.linear,) = _tables(lambda: nn.Embedding(self.FIELDS * self.ROWS, 1), 1)
        (self.factors,) = _tables(lambda: nn.Embedding(self.FIELDS * self.ROWS, width), 1)
        self.deep = mlp(self.FIELDS * width, 128, 64, 1)

    def forward(self, ids: Tensor) -> Tensor:
        ids = ids + self.starts
        v = self.factors(ids)
        pairs = 0.5 * (v.sum(1) ** 2 - (v**2).sum(1)).sum(1, keepdim=True)
        return torch.sigmoid(self.linear(ids).sum(1) + pairs + self.deep(v.flatten(1)))

    def sample(self, batch: int) -> Inputs:
        return (torch.randint(self.ROWS, (batch, self.FIELDS)),)


class TwoTower(nn.Module):
    """The user is the mean of a padded history."""

    ROWS = 100_000

    def __init__(self, width: int = 64) -> None:
        super().__init__()
        (self.items,) = _tables(lambda: nn.Embedding(self.ROWS, width, padding_idx=0), 1)
        self.user, self.item = mlp(width, 128, 64), mlp(width, 128, 64)

    def forward(self, history: Tensor, item: Tensor) -> Tensor:
        mask = (history != 0).unsqueeze(-1).float()
        user = self.user((self.items(history) * mask).sum(1) / mask.sum(1).clamp(min=1))
        return (functional.normalize(user) * functional.normalize(self.item(self.items(item)))).sum(
            -1
        )

    def sample(self, batch: int) -> Inputs:
        return padded(batch, 7 if batch == 3 else 100, self.ROWS), torch.randint(
            1, self.ROWS, (batch,)
        )


class Din(TwoTower):
    """The candidate attends over the user's history, as in the Deep Interest Network."""

    def __init__(self, width: int = 32) -> None:
        super().__init__(width)
        self.user, self.item = mlp(4 * width, 36, 1), mlp(2 * width, 128, 1)

    def forward(self, history: Tensor, item: Tensor) -> Tensor:
        keys, candidate = self.items(history), self.items(item)
        query = candidate.unsqueeze(1).expand_as(keys)
        scores = self.user(torch.cat([query, keys, query - keys, query * keys], -1)).squeeze(-1)
        weights = scores.masked_fill(history == 0, -1e9).softmax(1)
        user = torch.bmm(weights.unsqueeze(1), keys).squeeze(1)
        return torch.sigmoid(self.item(torch.cat([user, candidate], 1)))


class Model2Vec(nn.Module):
    """Static text embeddings: a mean bag, normalized."""

    ROWS = 29_528

    def __init__(self, width: int = 256) -> None:
        super().__init__()
        (self.bag,) = _tables(lambda: nn.EmbeddingBag(self.ROWS, width, mode="mean"), 1)

    def forward(self, ids: Tensor, offsets: Tensor) -> Tensor:
        return functional.normalize(self.bag(ids, offsets))

    def sample(self, batch: int) -> Inputs:
        return jagged(batch, 32, self.ROWS)


MODELS = {
    "dlrm_onehot": Dlrm,
    "dlrm_multihot": MultiHotDlrm,
    "dlrm_fixedhot": FixedHotDlrm,
    "dcn_v2": Dcn,
    "deepfm": DeepFm,
    "two_tower": TwoTower,
    "model2vec": Model2Vec,
    "din": Din,
}
