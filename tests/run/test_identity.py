"""A run knows its task, and keeps its secrets."""

import argparse
import dataclasses
import functools
import json
import os
import re
import shutil
import subprocess
import sys
import threading
from pathlib import Path

import gymnasium
import numpy as np
import pytest
from gymnasium import spaces

import parl_algos
from parl_algos.cli import main
from parl_algos.errors import InputError
from parl_algos.models import ActorCritic
from parl_algos.run import A2CRecipe, export, setting
from parl_algos.run.store.fingerprints import digest_of
from tests import tasks
from tests.tasks import Counter, assert_same_state, same_weights

FIXTURES = Path(__file__).parents[1] / "fixtures"
PASSWORD = "hunter2"
SIZE = 1


def train(env, run_dir, algo="a2c", **settings):
    if not settings.get("resume"):
        settings = {"num_envs": 1, "rollout_steps": 2, "eval_episodes": 1, **settings}
    return tasks.train(algo, env, run_dir, **{"steps": 2, **settings})


def files(folder):
    found = [path for path in Path(folder).rglob("*") if path.is_file() and path.name != ".lock"]
    return {path: path.read_bytes() for path in found}


def holding(text, folder):
    return [path.name for path, data in files(folder).items() if text.encode() in data]


class Maze(Counter):
    """An episode returns ``size``."""

    def __init__(self, size=1, password="", log=None, **others):
        super().__init__([size])
        self.log = [] if log is None else log

    def step(self, action):
        self.log.append(int(action))
        return super().step(action)


class Scaled(gymnasium.RewardWrapper):
    def __init__(self, env, factor=10, password=""):
        super().__init__(env)
        self.factor = factor

    def reward(self, reward):
        return self.factor * reward


@dataclasses.dataclass
class Site:
    size: int
    lock: object = dataclasses.field(default_factory=threading.Lock)

    def __call__(self):
        return Maze(self.size)

    def make(self):
        return self()


def by_global():
    return Maze(SIZE)


def sized_class(size):
    class Sized(Maze):
        def __init__(self):
            super().__init__(size)

    return Sized


def configured_class(config, args):
    class Configured(Maze):
        def __init__(self):
            super().__init__(config["size"] + args.size)

    return Configured


def holds(value):
    return lambda: Maze(extra=value)


FACTORIES = {
    "dict": lambda n: (lambda config: lambda: Maze(**config))({"size": n}),
    "partial": lambda n: functools.partial(Maze, size=n),
    "partial of a list": lambda n: functools.partial(Counter, [n]),
    "default": lambda n: lambda size=n: Maze(size),
    "keyword default": lambda n: lambda *, size=n: Maze(size),
    "bound method": lambda n: Site(n).make,
    "callable object": Site,
    "inner function": lambda n: (lambda make: lambda: make())(lambda: Maze(n)),
    "class": sized_class,
    "class on a dict": lambda n: configured_class({"size": n}, Site(0)),
    "class on an object": lambda n: configured_class({"size": 0}, Site(n)),
    "class attribute": lambda n: type("Walled", (Maze,), {"walls": [n]}),
    "dataclass": lambda n: holds(Site(n)),
    "array": lambda n: holds(np.r_[np.zeros(5000), n, np.zeros(5000)]),
    "path": lambda n: holds(Path(f"/data/{n}.csv")),
    "set": lambda n: holds({"wall", "door", n}),
    "long text": lambda n: holds("x" * 100 + str(n)),
    "space": lambda n: holds(spaces.Discrete(n)),
    "pattern": lambda n: holds(re.compile("a" * n)),
    "cached function": lambda n: holds(functools.cache(lambda: n)),
    "range": lambda n: holds(range(n)),
}


@pytest.mark.parametrize("factory", FACTORIES.values(), ids=FACTORIES)
def test_code_is_known_by_the_values_that_it_uses(factory):
    assert digest_of(factory(1)) == digest_of(factory(1)) != digest_of(factory(100))


def test_globals_count_and_values_that_are_not_read_do_not(monkeypatch):
    before = digest_of(by_global)
    monkeypatch.setitem(globals(), "SIZE", 2)
    assert digest_of(by_global) != before

    def digests(size, steps):
        args = argparse.Namespace(size=size, steps=steps)
        config = vars(args)
        monkeypatch.setenv("MAZE_SIZE", str(size))
        monkeypatch.setenv("MAZE_STEPS", str(steps))
        factories = (
            lambda: Maze(args.size),
            lambda: Maze(config["size"]),
            lambda: Maze(config.get("size", 3)),
            lambda: Maze(int(os.environ["MAZE_SIZE"])),
            lambda: Maze(int(os.getenv("MAZE_SIZE"))),
            configured_class(config, args),
        )
        return [digest_of(factory) for factory in factories]

    assert digests(1, steps=10) == digests(1, steps=20)
    assert set(digests(1, steps=10)).isdisjoint(digests(2, steps=10))
    assert digest_of(lambda p: 1 - p) != digest_of(lambda p: 1 + p)
    assert digest_of(lambda: Maze(size=2)) != digest_of(lambda: Maze(walls=2))


@pytest.mark.slow
def test_a_digest_is_the_same_in_another_process():
    script = "from tests.run.test_identity import *\n"
    script += "print(*(digest_of(factory(1)) for factory in FACTORIES.values()))"
    printed = subprocess.check_output([sys.executable, "-c", script], text=True)
    assert printed.split() == [digest_of(factory(1)) for factory in FACTORIES.values()]


def test_two_configs_are_kept_apart_and_not_resumed_as_each_other(tmp_path):
    maze = FACTORIES["dict"]
    for seed, size in enumerate([1, 1, 100]):
        train(maze(size), tmp_path / str(seed), seed=seed, eval_every=2)
    groups = parl_algos.compare(tmp_path)
    assert sorted((group["runs"], group["mean"]) for group in groups) == [(1, 100), (2, 1)]
    before = files(tmp_path)
    with pytest.raises(InputError, match=r"another task.*same_task=True"):
        train(maze(100), tmp_path / "0", resume=True, steps=4)
    assert files(tmp_path) == before
    train(maze(1), tmp_path / "0", resume=True, steps=4)
    train(maze(2), tmp_path / "0", resume=True, steps=6, same_task=True)
    train(maze(2), tmp_path / "0", resume=True, steps=8)


PARTS = {
    "wrapper": lambda n: {"wrappers": [lambda env: Scaled(env, n)]},
    "wrapper class": lambda n: {"wrappers": [Scaled if n == 1 else gymnasium.Wrapper]},
    "wrapper count": lambda n: {"wrappers": [Scaled] * n},
    "eval_env": lambda n: {"eval_env": lambda: Maze(n)},
    "model": lambda n: {"model": lambda obs, action: ActorCritic(obs, action, seed=n)},
    "schedule": lambda n: {"lr_schedule": lambda progress: 1 / n},
    "env_kwargs": lambda n: {"env_kwargs": {"password": f"{PASSWORD}{n}"}},
}


@pytest.mark.slow
@pytest.mark.parametrize("part", PARTS.values(), ids=PARTS)
def test_every_part_of_a_task_must_be_the_same_to_resume(tmp_path, part):
    train(Maze, tmp_path, **part(1))
    before = files(tmp_path)
    with pytest.raises(InputError, match="another task") as refusal:
        train(Maze, tmp_path, resume=True, steps=4, **part(2))
    assert PASSWORD not in str(refusal.value)
    assert files(tmp_path) == before
    train(Maze, tmp_path, resume=True, steps=4, **part(1))
    train(Maze, tmp_path, resume=True, steps=6, same_task=True, **part(2))


def test_an_id_that_was_registered_otherwise_is_another_task(tmp_path, monkeypatch):
    def register(size):
        spec = gymnasium.envs.registration.EnvSpec("Maze-v0", Maze, kwargs={"size": size})
        monkeypatch.setitem(gymnasium.registry, spec.id, spec)

    register(1)
    train("Maze-v0", tmp_path)
    train("Maze-v0", tmp_path, resume=True, steps=4)
    register(2)
    with pytest.raises(InputError, match="another task"):
        train("Maze-v0", tmp_path, resume=True, steps=6)


def test_other_bounds_and_an_edited_config_are_another_task(tmp_path, monkeypatch):
    train(Maze, tmp_path, env_kwargs={"size": 1})
    with monkeypatch.context() as patch:
        patch.setattr(Maze, "observation_space", spaces.Box(0, 1e7, (2,)))
        with pytest.raises(InputError, match=r"another task \(its observations were"):
            train(Maze, tmp_path, resume=True, steps=4)
    config = tmp_path / "config.json"
    config.write_text(config.read_text().replace('"size": 1', '"size": 9'))
    with pytest.raises(InputError, match=r"config\.json have changed in 'size'"):
        train(Maze, tmp_path, resume=True, steps=4)


def test_what_a_factory_counts_or_logs_is_no_change_of_task(tmp_path):
    calls = 0
    made = []
    log = []
    counts = {"made": 0}

    def factory():
        nonlocal calls
        calls += 1
        counts["made"] += 1
        made.append(calls)
        return Maze(2, log=log)

    agent = train(factory, tmp_path / "0", eval_every=2)
    parl_algos.evaluate(agent, factory)
    train(factory, tmp_path / "1", eval_every=2, seed=1)
    assert [group["runs"] for group in parl_algos.compare(tmp_path)] == [2]
    train(factory, tmp_path / "0", resume=True, steps=4)


def network(observation_space, action_space, password):
    return ActorCritic(observation_space, action_space)


def test_a_run_keeps_no_value_of_the_users_code(tmp_path, capsys, caplog):
    agent = train(
        lambda: Maze(password=PASSWORD),
        tmp_path,
        wrappers=[functools.partial(Scaled, password=PASSWORD)],
        eval_env=functools.partial(Maze, 1, PASSWORD),
        model=functools.partial(network, password=PASSWORD),
        lr_schedule=lambda progress, key=PASSWORD: len(key) / 7,
        eval_every=2,
        progress=True,
    )
    assert not holding(PASSWORD, tmp_path)
    assert PASSWORD not in capsys.readouterr().err + caplog.text
    hashes = agent.run_config["code_values"]
    assert hashes.keys() == {"env", "eval_env", "wrappers.0", "model", "lr_schedule"}

    shared = tmp_path / "shared"
    export(agent, shared / "policy.safetensors")
    export(agent, shared / "graph")
    agent.save(shared / "agent.safetensors")
    for text in (*hashes.values(), agent.run_config["run_id"], "scrypt", str(tmp_path), ".py"):
        assert not holding(text, shared)


def test_a_shared_file_has_no_text_of_the_users_and_asks_for_what_it_left_out(tmp_path, capsys):
    env = f"{__name__}:Maze"
    secret = tmp_path / PASSWORD
    texts = {"password": PASSWORD, "users": {PASSWORD: 1}, "maps": [str(secret)]}
    env_kwargs = {"size": 4, "prices": {0: (1.5, None)}, **texts}
    teacher = tasks.train("dqn", env, secret / "teacher", steps=1)
    parl_algos.evaluate(teacher, env, env_kwargs=env_kwargs, record=tmp_path / "out/rows.npz")
    agent = tasks.train(
        "dqn",
        env,
        secret / "run",
        steps=2,
        env_kwargs=env_kwargs,
        init_from=secret / "teacher",
        dataset=shutil.copy(tmp_path / "out/rows.npz", secret),
        minimize=f"info/{PASSWORD}",
    )
    (policy,) = export(agent, tmp_path / "out/policy.safetensors")
    agent.save(tmp_path / "out/agent.safetensors")
    assert not holding(PASSWORD, tmp_path / "out")

    loaded = parl_algos.load(policy)
    assert loaded.run_config["env_kwargs"] == {"size": 4, "prices": {"0": [1.5, None]}}
    (again,) = export(loaded, tmp_path / "again.safetensors")
    with pytest.raises(InputError, match="left out the environment's 'password', 'users', 'maps'"):
        parl_algos.evaluate(parl_algos.load(again), env)
    assert parl_algos.evaluate(loaded, env, env_kwargs=texts)["mean_return"] == 4
    assert main(["eval", str(policy), "--env", env]) == 2
    assert """--env-kwargs '{"password": "...", """ in capsys.readouterr().err
    assert main(["eval", str(policy), "--env", env, "--env-kwargs", json.dumps(texts)]) == 0
    assert capsys.readouterr().out.startswith("return 4.00")


@dataclasses.dataclass(frozen=True, kw_only=True)
class WithTexts(A2CRecipe):
    token: str = setting("none", "For a dashboard.")
    width: str = setting("narrow", "narrow or wide.")

    def build_model(self, observation_space, action_space, rng):
        hidden_sizes = [{"narrow": 2, "wide": 5}[self.width]]
        return ActorCritic(observation_space, action_space, hidden_sizes=hidden_sizes, seed=rng)


def test_a_users_own_text_setting_is_shared_only_if_it_builds_the_agent(tmp_path):
    agent = train(Maze, tmp_path / "run", WithTexts, token=PASSWORD, width="wide")
    (policy,) = export(agent, tmp_path / "out/policy.safetensors")
    assert not holding(PASSWORD, policy.parent)
    assert same_weights(parl_algos.load(policy).get_weights(), agent.get_weights())


def timed(env, password):
    return env


def test_a_run_of_version_1_knows_its_task_and_stops_holding_its_secrets(tmp_path):
    run_dir = shutil.copytree(FIXTURES / "config-v1-secrets", tmp_path / "run")
    assert "config.json" in holding(PASSWORD, run_dir)
    for source in (run_dir, FIXTURES / "policy-v1-secrets.safetensors"):
        export(parl_algos.load(source), tmp_path / "out/policy.safetensors")
        assert holding(PASSWORD, tmp_path / "out") == holding("swordfish", tmp_path / "out") == []

    def resume(first, second, steps):
        wrappers = [functools.partial(timed, password=second)]
        train(lambda: Counter(nan_in=first), run_dir, wrappers=wrappers, resume=True, steps=steps)

    for steps in (6, 8):
        for wrong in [("other", "swordfish"), (PASSWORD, "other")]:
            with pytest.raises(InputError, match="another task") as refusal:
                resume(*wrong, steps)
            assert PASSWORD not in str(refusal.value)
            assert "swordfish" not in str(refusal.value)
        resume(PASSWORD, "swordfish", steps)
        assert holding(PASSWORD, run_dir) == holding("swordfish", run_dir) == []


def test_evaluate_gives_the_runs_own_environment_its_arguments_and_wrappers(tmp_path):
    def score(agent, env, **options):
        return parl_algos.evaluate(agent, env, 1, **options)["mean_return"]

    agent = train(Maze, tmp_path / "a", env_kwargs={"size": 4}, wrappers=[Scaled])
    for each in (agent, parl_algos.load(tmp_path / "a")):
        assert score(each, Maze) == score(each, f"{__name__}:Maze") == 40
        assert score(each, Maze, wrappers=[]) == 4
        assert score(each, Maze, env_kwargs={}) == 10
        assert score(each, lambda: Maze(2)) == score(each, lambda: Scaled(Maze(2))) == 20
        assert score(each, Counter) == 3
    with pytest.raises(InputError, match="may or may not have inside it"):
        score(agent, lambda: gymnasium.wrappers.ClipReward(Maze(), 0, 1))
    with pytest.raises(InputError, match="env_kwargs for 'size'"):
        score(agent, lambda: Maze())
    assert score(agent, lambda: Maze(), env_kwargs={}) == 10
    with parl_algos.env.make_env(Maze) as bare, pytest.raises(InputError, match="have none"):
        score(agent, bare)

    def clipped():
        return gymnasium.wrappers.ClipReward(Maze(2), 0, 1)

    tripled = functools.partial(Scaled, factor=3)
    assert score(train(clipped, tmp_path / "b", wrappers=[tripled]), clipped) == 6
    with pytest.raises(InputError, match=r"Scaled\(\.\.\.\).*Name them again: wrappers="):
        score(parl_algos.load(tmp_path / "b"), clipped)


def test_a_file_cannot_have_a_function_called_as_its_wrapper(tmp_path):
    train(Maze, tmp_path, wrappers=[Scaled])
    config = tmp_path / "config.json"
    config.write_text(config.read_text().replace(f"{__name__}:Scaled", "builtins:print"))
    with pytest.raises(InputError, match="nothing is imported"):
        parl_algos.evaluate(parl_algos.load(tmp_path), Maze)


def test_load_opens_what_save_wrote(tmp_path):
    agent = train("CartPole-v1", tmp_path / "run", hidden_sizes=[3], normalize_obs=True)
    agent.save(tmp_path / "first")
    parl_algos.load(tmp_path / "first").save(tmp_path / "second")
    loaded = parl_algos.load(tmp_path / "second")
    assert_same_state(loaded.state_dict(), agent.state_dict())
    loaded.restore(tmp_path / "first")
    with pytest.raises(InputError, match="call its restore"):
        parl_algos.load(FIXTURES / "agent-v1.safetensors")


def first_weights(env, run_dir, **settings):
    seen = []

    class First(parl_algos.run.Callback):
        def on_start(self, run):
            seen.append(run.agent.get_weights())

    train(env, run_dir, callbacks=[First()], **settings)
    return seen[0]


def test_init_from_takes_an_agent_that_was_built_by_hand(tmp_path):
    both = Maze().observation_space, Maze().action_space
    algorithm = parl_algos.algorithms.A2C(ActorCritic(*both, seed=5))
    agent = parl_algos.agents.RolloutAgent(algorithm, *both)
    assert same_weights(first_weights(Maze, tmp_path, init_from=agent), agent.get_weights())


def test_init_from_takes_an_agent_or_a_config_files_key(tmp_path):
    agent = train(Maze, tmp_path / "a", hidden_sizes=[3], seed=1)
    before = agent.state_dict()
    assert same_weights(first_weights(Maze, tmp_path / "b", init_from=agent), agent.get_weights())
    assert_same_state(agent.state_dict(), before)
    config = tmp_path / "c.json"
    config.write_text(json.dumps({"init_from": str(tmp_path / "a")}))
    assert same_weights(first_weights(Maze, tmp_path / "c", config=config), agent.get_weights())

    train(Maze, tmp_path / "b", resume="auto", steps=4, init_from=agent)
    train(Maze, tmp_path / "c", resume="auto", steps=4, init_from=tmp_path / "a")
    for name in "ac":
        with pytest.raises(InputError, match="cannot change init_from"):
            train(Maze, tmp_path / name, resume=True, steps=6, init_from=tmp_path / "b")
    with pytest.raises(InputError, match="started from an agent"):
        train(Maze, tmp_path / "d", config=tmp_path / "b/config.json")
    with pytest.raises(parl_algos.errors.InputTypeError, match="init_from must be"):
        train(Maze, tmp_path / "d", init_from=agent.alg.model)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ('{\n"lr": 0.1 // small\n}', "line 2 has a comment"),
        ('# mine\n{"lr": 0.1}', "line 1 has a comment"),
        ('{"lr": 0.1}\n/* done */', "line 2 has a comment"),
        ('{\n"lr": 0.1,\n}', "line 2 has a trailing comma"),
        ('{"hidden_sizes": [8, 8,]}', "trailing comma"),
        ('```json\n{"lr": 0.1}\n```', "line 1 has a code fence"),
        ("{'lr': 0.1}", "quotes"),
        ('{"recurrent": True}', "true, false and null"),
        ('{"env": "Acrobot-v1"}', "is for Acrobot-v1, and this run is on CartPole-v1"),
        ('{"format_version": 2, "env": "Acrobot-v1", "env_kwargs": {"g": 1}}', "may not suit"),
        ('{"atari": true}', "atari is no setting"),
        ('{"init_from": 3}', "init_from must be a str"),
        ('{"wrappers": ["mine:Scaled"]}', "Name them again"),
        ('{"eval_env": "mine:Maze"}', "Name it again: eval_env='mine:Maze'"),
    ],
)
def test_a_config_file_has_its_effect_or_the_cause_is_named(tmp_path, text, message):
    (tmp_path / "c.json").write_text(text)
    with pytest.raises(InputError, match=message):
        train("CartPole-v1", tmp_path / "run", config=tmp_path / "c.json")
    assert not (tmp_path / "run").exists()


def test_a_suffix_and_a_format_must_agree(tmp_path):
    agent = parl_algos.load(FIXTURES / "policy-v1.safetensors")
    suffixes = {"safetensors": ["safetensors"], "onnx": ["ONNX"], "paddle": ["json", "pdiparams"]}
    for own_format, own_suffixes in suffixes.items():
        for suffix in own_suffixes:
            for other in suffixes.keys() - {own_format}:
                with pytest.raises(InputError, match=f"is for {own_format}, but the format is"):
                    export(agent, tmp_path / f"p.{suffix}", other)
    assert not list(tmp_path.iterdir())
