import json
import shutil
from pathlib import Path

import numpy as np
import pytest
from numpy.testing import assert_allclose
from safetensors import safe_open
from safetensors.numpy import load_file, save_file

import parl_algos
from parl_algos.cli import main
from parl_algos.errors import InputError
from parl_algos.run import export
from tests.tasks import Jobs, Nested, assert_same_state, same_weights, train

STORED = Path(__file__).parents[1] / "fixtures" / "policy-v1.safetensors"
REPLAY = {"warmup_steps": 8, "batch_size": 4}


@pytest.mark.parametrize(
    ("algo", "env", "settings"),
    [
        ("ppo", Jobs, {"rollout_steps": 4, "recurrent": True, "lstm_size": 4}),
        ("a2c", Nested, {"activation": "silu", "optimizer": "sgd"}),
        ("reinforce", "CartPole-v1", {}),
        ("dqn", Jobs, REPLAY),
        ("td3", Nested, {**REPLAY, "normalize_obs": True}),
        ("sac", "Pendulum-v1", REPLAY),
    ],
)
def test_the_file_alone_acts_as_the_run_did(tmp_path, algo, env, settings):
    agent = train(algo, env, tmp_path / "run", steps=40, hidden_sizes=8, **settings)
    shutil.rmtree(tmp_path / "run")
    (file,) = export(agent, tmp_path / "policy.safetensors")
    assert not any("optimizer" in name or "target" in name for name in load_file(file))
    loaded = parl_algos.load(file)
    assert loaded.trained_with_masks == agent.trained_with_masks
    for deterministic in (True, False):
        scores = [parl_algos.evaluate(each, env, 2, 0, deterministic) for each in (agent, loaded)]
        assert scores[0] == scores[1]
    (again,) = export(loaded, tmp_path / "again", "safetensors")
    assert_same_state(load_file(file), load_file(again))


def test_a_stored_file_of_version_1_opens():
    obs = np.float32([[1, 0, 0.5], [0, -1, -3]])
    assert_allclose(parl_algos.load(STORED).predict(obs).ravel(), [0.9349388, 0.7454134], atol=1e-5)


def test_the_commands_take_it(tmp_path, capsys):
    assert main(["eval", str(STORED), "--episodes", "1", "--json"]) == 0
    assert json.loads(capsys.readouterr().out)["lengths"] == [200]
    assert main(["export", str(STORED), str(tmp_path / "graph")]) == 0
    assert (tmp_path / "graph.pdiparams").exists()


def test_a_run_starts_from_a_file_or_a_best_policy_in_a_network_of_its_shape(tmp_path):
    shape = {"hidden_sizes": (3, 5), "activation": "gelu", "normalize_obs": True}
    train(
        "td3",
        "Pendulum-v1",
        tmp_path / "run",
        steps=20,
        eval_every=10,
        eval_episodes=1,
        **REPLAY,
        **shape,
    )
    best = parl_algos.load(tmp_path / "run", checkpoint="best")
    sources = (
        tmp_path / "run/checkpoints/best.safetensors",
        *export(best, tmp_path / "p.safetensors"),
    )
    for source in sources:
        unlearned = {"steps": 1, "warmup_steps": 1, "init_from": source}
        started = train("td3", "Pendulum-v1", tmp_path / source.stem, **unlearned)
        assert same_weights(started.get_weights(), best.get_weights())
        assert started.run_config["activation"] == "gelu"


def test_damaged_later_and_misplaced_files_get_short_messages(tmp_path):
    data, file = STORED.read_bytes(), tmp_path / "policy.safetensors"
    for damaged in (b"", data[:-9], data[:-1] + bytes([data[-1] ^ 1]), b"not a policy"):
        file.write_bytes(damaged)
        with pytest.raises(InputError, match="is damaged"):
            parl_algos.load(file)
    with safe_open(STORED, "np") as stored:
        save_file(load_file(STORED), file, {**stored.metadata(), "version": "3"})
    with pytest.raises(InputError, match="upgrade parl-algos"):
        parl_algos.load(file)
    with pytest.raises(InputError, match="there is no policy file"):
        parl_algos.load(tmp_path / "absent.safetensors")

    agent = train("a2c", "CartPole-v1", tmp_path / "run", steps=1)
    checkpoint = next(tmp_path.glob("run/checkpoints/step-*"))
    with pytest.raises(InputError, match="needs its run's folder"):
        parl_algos.load(shutil.copy(checkpoint, tmp_path))
    with pytest.raises(InputError, match="would be lost"):
        export(agent, checkpoint)


def test_it_imports_nothing_that_it_names(tmp_path, capsys):
    agent = train("ppo", "tests.tasks:Jobs", tmp_path / "run", steps=1, rollout_steps=2)
    (file,) = export(agent, tmp_path / "policy.safetensors")
    assert main(["eval", str(file)]) == 2
    assert "--env tests.tasks:Jobs" in capsys.readouterr().err
