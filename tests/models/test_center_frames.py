"""``NatureCNN(center_frames=True)`` against a plain one that is given the centred frames."""

import numpy as np
import paddle
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from parl_algos.models import NatureCNN

SHAPE = (2, 36, 36)


def frames(*levels):
    """One image for each pair of grey levels."""
    return paddle.to_tensor(np.array(levels, "uint8")[:, :, None, None] + np.zeros(SHAPE, "uint8"))


def test_the_background_is_the_mean_lit_frame_of_the_first_training_batch():
    cnn = NatureCNN(SHAPE, center_frames=True, seed=0)
    with paddle.no_grad():
        cnn(frames((200, 200)))
    cnn.eval()
    cnn(frames((200, 200)))
    cnn.train()
    cnn(frames((0, 0)))
    assert not cnn.background.numpy().any()
    cnn(frames((0, 10), (20, 60)))
    cnn(frames((200, 200)))
    assert_array_equal(cnn.state_dict()["background"].numpy(), np.full(SHAPE[1:], 30))


@pytest.mark.parametrize("tune", ["1", "0"], ids=["kernels", "paddle"])
def test_frames_are_centred_and_amplified_and_black_ones_stay_black(tune, monkeypatch):
    monkeypatch.setenv("PARL_ALGOS_TUNE", tune)
    rng = np.random.default_rng(0)
    cnn, plain = NatureCNN(SHAPE, center_frames=True, seed=0), NatureCNN(SHAPE, seed=0)
    background = rng.uniform(0, 255, SHAPE[1:]).astype("float32")
    cnn.background.set_value(background)
    images = rng.integers(0, 256, (11, *SHAPE), "uint8")
    centred = (images - background) * 8
    images[9, 0] = centred[9, 0] = 0
    ours = cnn(paddle.to_tensor(images))
    expected = plain(paddle.to_tensor(centred))
    (ours.sum() + expected.sum()).backward()
    gradients = [net.parameters()[0].grad for net in (cnn, plain)]
    for a, b in [(ours, expected), gradients]:
        assert_allclose(a.numpy(), b.numpy(), rtol=1e-4, atol=2e-5 * np.abs(b.numpy()).max())
