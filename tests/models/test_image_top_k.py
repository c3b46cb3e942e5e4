import sys

import numpy as np
import pytest

pytest.importorskip("onnxruntime_extensions")
Image = pytest.importorskip("PIL.Image")

import ort_ext  # noqa: E402

pytestmark = pytest.mark.frameworks


@pytest.mark.parametrize("suffix", ["png", "jpg"])
@pytest.mark.parametrize(("colour", "hits"), [((230, 190, 20), 4), ((100, 120, 145), 2)])
def test_scores_and_hits_match_pillow_and_numpy(script, capsys, monkeypatch, suffix, colour, hits):
    model, path = script("image_top_k"), f"image.{suffix}"
    pixels = colour + np.random.default_rng(0).integers(-20, 20, (24, 40, 3))
    Image.fromarray(pixels.astype(np.uint8)).save(path)

    mean = np.asarray(Image.open(path), float).mean((0, 1)) / 127.5 - 1
    scores = np.clip((2 * np.array(list(model.COLOURS.values())) - 1) @ mean / 6 + 0.5, 0, 1)
    expected = (scores >= np.sort(scores)[-model.K]) | (scores >= model.CONFIDENT)
    assert expected.sum() == hits

    feeds = {"image": np.fromfile(path, np.uint8), "labels": np.arange(len(scores))}
    actual, _ = ort_ext.create_session(model.build_model()).run(None, feeds)
    np.testing.assert_allclose(actual, scores, atol=1e-5 if suffix == "png" else 5e-3)

    monkeypatch.setattr(sys, "argv", ["image_top_k.py", path, *model.COLOURS])
    model.main()
    assert [line.endswith("hit") for line in capsys.readouterr().out.splitlines()] == list(expected)
