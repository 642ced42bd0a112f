"""A subclass of the real ``parl.Model`` trains, saves, resumes and exports."""

import numpy as np
import paddle
import pytest
from numpy.testing import assert_allclose, assert_equal

import parl_algos

SMALL = {"warmup_steps": 40, "batch_size": 16}


@pytest.mark.parametrize(
    ("algo", "env", "network", "sizes", "settings"),
    [
        ("a2c", "CartPole-v1", "ActorCritic", (4, 2), {"lr_decay": False}),
        ("ddpg", "Pendulum-v1", "OneCritic", (3, 1), SMALL),
        ("td3", "Pendulum-v1", "TwinCritics", (3, 1), SMALL),
    ],
    ids=["a2c", "ddpg", "td3"],
)
def test_the_whole_life_of_a_run(tmp_path, networks, algo, env, network, sizes, settings):
    def model():
        paddle.seed(0)
        return getattr(networks, network)(*sizes)

    def train(name, steps, **options):
        options |= {"eval_every": 0, "progress": False, "threads": 1, **settings}
        return parl_algos.train(
            algo, env, model=model(), steps=steps, run_dir=tmp_path / name, **options
        )

    whole = train("whole", 160)
    assert type(whole.alg.model) is getattr(networks, network)
    weights = whole.get_weights()
    assert not any(np.array_equal(weights[key], w) for key, w in model().get_weights().items())

    train("parts", 80)
    assert_equal(train("parts", 160, resume=True).get_weights(), weights)
    loaded = parl_algos.load(tmp_path / "parts", model=model())
    assert_equal(loaded.get_weights(), weights)

    parl_algos.run.export(loaded, tmp_path / "policy")
    obs = np.random.default_rng(0).normal(size=(32, sizes[0])).astype(np.float32)
    exported = paddle.jit.load(str(tmp_path / "policy"))(paddle.to_tensor(obs)).numpy()
    assert_allclose(exported, whole.predict(obs), atol=1e-5)
    assert len(np.unique(exported)) > 1
