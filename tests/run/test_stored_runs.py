"""Files that earlier releases wrote. They are never regenerated: a new version adds new ones."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
from gymnasium.spaces import Box, Discrete

import parl_algos
from parl_algos.run.store.folder import RunFolder
from tests.released import stored_runs
from tests.tasks import Crash, assert_same_state, crash_at, train

FIXTURES = Path(__file__).parent.parent / "fixtures"
# Their statistics now come from the rows that they learn on: relabelled goals count, and the
# blanks of agents that are away do not.
LEARN_BETTER_NOW = ("sac", "mappo", "maddpg", "maddpg-collectors", "qmix")


def test_a_stored_game_goes_on_with_its_pool(tmp_path):
    from tests.games.toys import Sticks

    run_dir = shutil.copytree(FIXTURES / "game-v1", tmp_path / "run")
    parl_algos.train("ppo", Sticks, run_dir=run_dir, resume=True, steps=96, progress=False)
    pool = RunFolder(run_dir).load_latest()["feed"]["pool"]
    assert [each["step"] for each in pool["snapshots"]] == [0, 32, 64, 96]


def test_a_stored_learner_goes_on_with_its_open_decisions(tmp_path):
    run_dir = shutil.copytree(FIXTURES / "learner-v1", tmp_path / "run")
    spaces = Box(-9, 9, (1,)), Discrete(2)
    with parl_algos.Learner(
        "a2c", *spaces, run_dir=run_dir, resume=True, progress=False
    ) as learner:
        assert (learner.steps, learner.open_decisions) == (2, [1])
        learner.tell(1, 1.0, [2])
        assert learner.steps == 3


def size(agent):
    return sum(float(np.abs(array).sum()) for array in agent.get_weights().values())


@pytest.mark.parametrize(
    ("algo", "env", "stored", "resumed"),
    [
        ("a2c", "CartPole-v1", 38.1202, 38.1191),
        ("reinforce", "CartPole-v1", 20.5994, 20.6257),
        ("ppo", "tests.tasks:Jobs", 39.2429, 39.4538),
        ("ddpg", "Pendulum-v1", 12.4655, 12.8781),
        ("td3", "Pendulum-v1", 19.2535, 19.6579),
        ("sac", "Pendulum-v1", 19.8050, 19.5502),
    ],
)
def test_a_run_of_version_1_opens_and_goes_on_as_it_did_then(tmp_path, algo, env, stored, resumed):
    run_dir = shutil.copytree(FIXTURES / "runs-v1" / algo, tmp_path / "run")
    agent = parl_algos.load(run_dir)
    assert size(agent) == pytest.approx(stored, abs=1e-4)
    state, then = agent.state_dict(), RunFolder(run_dir).load_latest()["agent"]
    if algo == "reinforce":  # Its unfinished episodes are now steps that wait.
        episodes = [*then.pop("running"), *then.pop("finished")]
        present = state.pop("waiting")["columns"]["7"]
        assert present.sum() == sum(len(columns[0]) for columns in episodes if columns)
    assert_same_state(state, then)
    curve = (run_dir / "metrics.csv").read_text()
    agent = parl_algos.train(algo, env, run_dir=run_dir, resume=True, steps=128, progress=False)
    assert size(agent) == pytest.approx(resumed, abs=3e-4)
    assert (run_dir / "metrics.csv").read_text().startswith(curve)


def test_a_run_of_version_1_goes_on_in_version_2(tmp_path):
    def resume(run_dir, **options):
        return train("td3", "Pendulum-v1", run_dir, resume=True, steps=128, **options)

    once, twice = (shutil.copytree(FIXTURES / "runs-v1" / "td3", tmp_path / n) for n in "12")
    with pytest.raises(Crash):
        resume(twice, checkpoint_every=10, callbacks=[crash_at(75)])
    assert "parts" in RunFolder(twice).load_latest()
    assert_same_state(resume(twice).state_dict(), resume(once).state_dict())


@pytest.mark.parametrize("newest_is_lost", [False, True])
def test_a_run_of_version_2_opens_and_goes_on_as_it_did_then(tmp_path, newest_is_lost):
    run_dir = shutil.copytree(FIXTURES / "runs-v2" / "td3", tmp_path / "run")
    assert size(parl_algos.load(run_dir)) == pytest.approx(19.2664, abs=1e-4)
    if newest_is_lost:
        (run_dir / "checkpoints" / "memory" / "rows-000000000064-0000.safetensors").unlink()
    options = {"resume": True, "steps": 64, "progress": False}
    agent = parl_algos.train("td3", "Pendulum-v1", run_dir=run_dir, **options)
    rewards = agent.memory.sample_batch_by_index(np.arange(40))[2]
    assert rewards @ np.arange(40) == pytest.approx(-5490.209, abs=1e-2)
    agent = parl_algos.train("td3", "Pendulum-v1", run_dir=run_dir, **{**options, "steps": 128})
    assert size(agent) == pytest.approx(19.7002, abs=3e-4)


def test_an_agent_file_and_a_best_checkpoint_of_version_1_open():
    best = parl_algos.load(FIXTURES / "runs-v1" / "td3", checkpoint="best")
    expected = best.state_dict()
    best.set_weights({name: 0 * array for name, array in best.get_weights().items()})
    best.restore(FIXTURES / "agent-v1.safetensors")
    assert size(best) == pytest.approx(19.2535, abs=1e-4)
    assert_same_state(best.state_dict(), expected)


@pytest.mark.parametrize("name", ["runs-v3/td3", "agent-v2.safetensors", "policy-v2.safetensors"])
def test_the_files_of_a_run_of_version_3_act_as_they_did(name):
    actions = parl_algos.load(FIXTURES / name).predict([[1, 0, 0.5], [0, 1, -80]])
    assert actions.ravel() == pytest.approx([-0.3977583, -1.1250205], abs=1e-5)


def test_a_run_of_version_3_goes_on_as_it_did_then(tmp_path):
    run_dir = shutil.copytree(FIXTURES / "runs-v3" / "td3", tmp_path / "run")
    agent = train("td3", "Pendulum-v1", run_dir, resume=True, steps=128)
    assert agent.alg.tau == 0.25  # A callback had set it.
    assert size(agent) == pytest.approx(20.1197, abs=3e-4)


def test_the_policy_that_comes_with_the_repository_swings_up():
    agent = parl_algos.load(FIXTURES.parent.parent / "examples" / "pendulum")
    assert parl_algos.evaluate(agent, "Pendulum-v1", 20)["mean_return"] > -200


@pytest.mark.parametrize("name", stored_runs.CASES)
def test_each_run_of_8610e12_opens_whole_acts_as_it_did_and_resumes(tmp_path, monkeypatch, name):
    stored = FIXTURES / "runs-8610e12"
    expected = json.loads((stored / "expected.json").read_text())[name]
    monkeypatch.chdir(tmp_path)
    shutil.copytree(stored / name, name)
    shutil.copy(stored / "data.npz", tmp_path)
    for source in (name, f"{name}/policy.safetensors"):
        actions = stored_runs.actions(parl_algos.load(source))
        assert actions == pytest.approx(expected["actions"], abs=1e-5)
    agent = stored_runs.train(name, name, resume=True, steps=stored_runs.RESUMED)
    tolerance = 0.5 if name in LEARN_BETTER_NOW else 1e-3
    assert stored_runs.size(agent) == pytest.approx(expected["resumed"], abs=tolerance)


@pytest.mark.parametrize("name", ["dqn", "dqn-unmasked", "sac", "maddpg", "qmix"])
def test_a_memory_of_8610e12_has_all_its_rows(tmp_path, name):
    stored = FIXTURES / "runs-8610e12"
    run_dir = shutil.copytree(stored / name, tmp_path / name)
    agent = stored_runs.train(name, run_dir, resume=True, steps=stored_runs.STORED)
    expected = json.loads((stored / "expected.json").read_text())[name]
    assert stored_runs.rewards(agent) == expected["rewards"]
