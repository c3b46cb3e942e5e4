import numpy as np

SCALE, ALPHA = 1.0507009873554805, 1.6732632423543772


def reference_step(weights, x, target, learning_rate):
    """Plain backpropagation in float64, with slopes from the layers' inputs."""
    activations, slopes = [x.astype(float)], [None]
    for w in weights[:-1]:
        z = activations[-1] @ w
        activations.append(SCALE * np.where(z < 0, ALPHA * np.expm1(z), z))
        slopes.append(SCALE * np.where(z < 0, ALPHA * np.exp(z), 1))
    error = activations[-1] @ weights[-1] - target
    loss, updated = np.mean(error**2), []
    for w, h, slope in zip(weights[::-1], activations[::-1], slopes[::-1], strict=True):
        updated.insert(0, w - learning_rate * h.T @ error / len(x))
        if slope is not None:
            error = error @ w.T * slope
    return loss, updated


def test_the_weights_follow_numpy_step_by_step(script):
    model, rng = script("self_normalizing"), np.random.default_rng(1)
    initial, batches = model.make_weights(rng), list(model.make_batches(rng, 30))
    expected = [w.astype(float) for w in initial]
    buffers = []
    for batch, (loss, weights) in zip(batches, model.train(initial, batches), strict=True):
        expected_loss, expected = reference_step(expected, *batch, model.LEARNING_RATE)
        np.testing.assert_allclose(loss, expected_loss, rtol=1e-5)
        for actual, wanted in zip(weights, expected, strict=True):
            np.testing.assert_allclose(actual, wanted, rtol=0, atol=2e-6)
        buffers.append(weights[0].ctypes.data)
    assert buffers == buffers[:2] * 15 and buffers[0] != buffers[1]


def test_the_loss_falls(script, capsys):
    script("self_normalizing").main()
    losses = [float(line.split()[-1]) for line in capsys.readouterr().out.splitlines()]
    assert losses[-1] < losses[0] / 10
