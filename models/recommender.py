"""Trains a recommender in torch, and serves its shortlists and their hit rate in ONNX Runtime.

Needs: pip install 'ort-ext[torch]'
"""

from pathlib import Path

import torch
from torch import Tensor

import ort_ext
import ort_ext.torch

ITEMS, GENRES, K = 100, 20, 5


class Recommender(torch.nn.Module):
    """Scores every item from the mean embedding of the items that a user has seen."""

    def __init__(self) -> None:
        super().__init__()
        self.history = torch.nn.EmbeddingBag(ITEMS, 16, mode="mean")
        self.catalogue = torch.nn.Linear(16, ITEMS)

    def score(self, seen: Tensor, offsets: Tensor) -> Tensor:
        scores: Tensor = self.catalogue(self.history(seen, offsets))
        return scores

    def forward(self, seen: Tensor, offsets: Tensor, chosen: Tensor) -> tuple[Tensor, Tensor]:
        """Weights that are 0 for all but a shortlist, and whether the choice was in the top K."""
        scores = self.score(seen, offsets)
        return ort_ext.torch.sparsemax(scores), ort_ext.torch.in_top_k(scores, chosen, K)


def make_users(users: int) -> tuple[Tensor, Tensor, Tensor]:
    """Histories of 1 to 8 items laid end to end, where each starts, and the item chosen next."""

    def pick(genres: Tensor) -> Tensor:
        return genres + GENRES * torch.randint(ITEMS // GENRES, genres.shape)

    genres, lengths = torch.randint(GENRES, (users,)), torch.randint(1, 9, (users,))
    return pick(genres.repeat_interleave(lengths)), lengths.cumsum(0) - lengths, pick(genres)


def train() -> Recommender:
    model = Recommender()
    optimizer = torch.optim.Adam(model.parameters(), lr=0.05)
    for _ in range(80):
        seen, offsets, chosen = make_users(256)
        optimizer.zero_grad()
        torch.nn.functional.cross_entropy(model.score(seen, offsets), chosen).backward()
        optimizer.step()
    return model.eval()


def export(model: Recommender, path: Path) -> None:
    ort_ext.torch.export(
        model,
        make_users(4),
        path,
        dynamic_shapes={"seen": {0: "entries"}, "offsets": {0: "users"}, "chosen": {0: "users"}},
        output_names=["shortlist", "hits"],
        external_data=False,
        verbose=False,
    )


def main() -> None:
    torch.manual_seed(0)
    path = Path("recommender.onnx")
    export(train(), path)

    seen, offsets, chosen = (tensor.numpy() for tensor in make_users(1000))
    session = ort_ext.create_session(path)
    shortlist, hits = session.run(None, {"seen": seen, "offsets": offsets, "chosen": chosen})
    print(f"hit rate at {K}: {hits.mean():.1%}")
    print(f"items in a shortlist: {(shortlist > 0).sum(1).mean():.1f} of {ITEMS}")


if __name__ == "__main__":
    main()
