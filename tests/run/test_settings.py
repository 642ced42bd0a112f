"""A setting has the effect that it names, or is refused."""

import dataclasses
import json
import re
from dataclasses import dataclass
from typing import ClassVar

import numpy as np
import paddle
import pytest

import parl_algos
from parl_algos import run
from parl_algos.cli import main
from parl_algos.errors import InputError
from parl_algos.models import ActorCritic, ActorQCritic, QNetwork, RecurrentActorCritic
from parl_algos.run import PPORecipe, SACRecipe, setting
from parl_algos.run.recipes.base import with_defaults
from parl_algos.run.recipes.registry import recipes
from tests.algorithms_in_small import ALGORITHMS, small_run
from tests.tasks import same_weights, train
from tests.teams.toys import RelayWithState

CART, PENDULUM = "CartPole-v1", "Pendulum-v1"
BRIEF = {"steps": 8, "num_envs": 1, "eval_every": 0}
BRIEF_PPO = {**BRIEF, "rollout_steps": 8, "epochs": 1}


def config_of(run_dir):
    return json.loads((run_dir / "config.json").read_text())


@pytest.mark.parametrize(
    ("algo", "env", "settings", "message"),
    [
        ("ppo", CART, {"model": ActorCritic, "recurrent": True}, "recurrent=True .* state_size"),
        ("td3", PENDULUM, {"noise_theta": 0.5}, "Add noise='ou'"),
        ("dqn", CART, {"importance_exponent": 0.5}, "Add priority_exponent="),
        ("td3", PENDULUM, {"dataset": "a.npz", "updates_per_step": 4}, "each step is one update"),
        ("a2c", CART, {"model": ActorCritic, "recurrent": True}, "ActorCritic keeps no state"),
        ("ppo", CART, {"weight_decay": 0.1}, "weight_decay=0.1 needs optimizer='adamw'"),
        ("sac", PENDULUM, {"weight_decay": 0.01}, "weight_decay=0.01 needs optimizer='adamw'"),
        ("dqn", CART, {"weight_decay": 0.1, "optimizer": "sgd"}, "sgd does not decay"),
        ("ppo", CART, {"model": ActorCritic, "hidden_sizes": 8}, "hidden_sizes.* built-in network"),
        ("td3", PENDULUM, {"model": ActorQCritic, "hidden_sizes": (256, 256)}, "hidden_sizes"),
        ("ppo", CART, {"model": RecurrentActorCritic, "lstm_size": 8}, "lstm_size=8 shapes"),
        ("ppo", CART, {"model": ActorCritic, "center_frames": True}, "center_frames=True shapes"),
        ("ppo", CART, {"model": ActorCritic, "any_image_layout": False}, "any_image_layout"),
        ("ppo", PENDULUM, {"model": ActorCritic, "initial_log_std": -1}, "initial_log_std"),
        ("dqn", CART, {"model": QNetwork, "dueling": False}, "dueling=False shapes"),
        ("dqn", CART, {"model": QNetwork, "dueling": True}, "dueling=True shapes"),
        ("qmix", RelayWithState, {"model": object, "mixer_size": 8}, "mixer_size=8 shapes"),
        ("mappo", RelayWithState, {"model": object, "central_critic": False}, "central_critic"),
        ("a2c", CART, {"lstm_size": 8}, "lstm_size=8 .* Add recurrent=True"),
        ("ppo", CART, {"sequence_length": 8}, "sequence_length=8 .* Add recurrent=True"),
        ("ppo", CART, {"recurrent": True, "sequence_length": 200}, "cut to rollout_steps=128"),
        ("ppo", CART, {"recurrent": True, "sequence_length": 9, "batch_size": 8}, "batch_size=8"),
        ("ppo", CART, {"lr_decay": True, "lr_schedule": "constant"}, "lr_decay=True and lr_sch"),
        ("dqn", CART, {"adam_epsilon": 0.1, "optimizer": "sgd"}, "adam_epsilon=0.1 .* no epsilon"),
        ("td3", PENDULUM, {"bc_alpha": 2.5}, "bc_alpha=2.5 .* Add dataset="),
        ("td3", PENDULUM, {"dataset": "a.npz", "clip_rewards": True}, "clip_rewards=True .* data"),
        ("dqn", CART, {"dataset": "a.npz", "life_ends_return": True}, "life_ends_return=True"),
        ("ppo", "pong", {"subprocesses": True}, "subprocesses=True .* use collectors"),
        ("ppo", CART, {"entropy_coeff": 0.01}, "give entropy_coeff=-0.01"),
        ("a2c", CART, {"entropy_coeff": 0.01}, "give entropy_coeff=-0.01"),
        ("impala", CART, {"entropy_coeff": 0.01}, "give entropy_coeff=-0.01"),
        ("mappo", RelayWithState, {"entropy_coeff": 0.01}, "give entropy_coeff=-0.01"),
        ("td7", PENDULUM, {"tau": 0.005}, "tau=0.005 would do nothing. TD7 .* target_every"),
        ("td7", PENDULUM, {"dataset": "a.npz", "policy_checkpoints": True}, "dataset plays none"),
        ("qmix", RelayWithState, {"n_step": 3}, "n_step=3 would do nothing. QMIX"),
        ("ppo", CART, {"weight_decay": 0.1, "seeds": [0, 1]}, "needs optimizer='adamw'"),
    ],
)
def test_what_the_user_would_not_get_is_refused_before_a_folder_is_made(
    tmp_path, algo, env, settings, message
):
    with pytest.raises(InputError, match=message):
        train(algo, env, tmp_path / "run", steps=1, **settings)
    assert not (tmp_path / "run").exists()


def test_the_command_line_is_refused_in_flags(tmp_path, capsys):
    flags = ["--weight-decay", "0.1", "--run-dir", str(tmp_path / "run")]
    assert main(["train", "ppo", CART, *flags]) == 2
    assert "--weight-decay 0.1 needs --optimizer adamw" in capsys.readouterr().err


@pytest.mark.parametrize(
    "settings",
    [
        {"model": RecurrentActorCritic, "recurrent": True, "sequence_length": 4},
        {"model": RecurrentActorCritic, "sequence_length": 4},
        {"model": ActorCritic, "recurrent": False, "hidden_sizes": None, "activation": "relu"},
        {"recurrent": False, "lstm_size": 8, "sequence_length": 4},
        {"weight_decay": 0, "eval_episodes": 3, "life_ends_return": True, "initial_log_std": -1},
        {"lr_decay": True, "lr_schedule": "linear"},
        {"lr_decay": False, "lr_schedule": "cosine"},
    ],
)
def test_what_is_honoured_or_merely_has_nothing_to_do_is_accepted(tmp_path, settings):
    agent = train("ppo", CART, tmp_path, **BRIEF_PPO, **settings)
    assert bool(agent.state_size) == (settings.get("model") is RecurrentActorCritic)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"activation": "relu"}, "activation='relu' does not fit init_from, .* activation='elu'"),
        ({"hidden_sizes": 4}, r"does not fit init_from, .* hidden_sizes=\(8,\)"),
        ({"recurrent": True}, "recurrent=True does not fit init_from"),
        ({"initial_log_std": -2}, "initial_log_std=-2.0 does not fit init_from"),
    ],
)
def test_the_network_of_init_from_cannot_be_reshaped(tmp_path, settings, message):
    first = {**BRIEF_PPO, "activation": "elu", "hidden_sizes": 8, "initial_log_std": -1}
    train("ppo", PENDULUM, tmp_path / "a", **first)
    train("ppo", PENDULUM, tmp_path / "b", init_from=tmp_path / "a", **first)
    with pytest.raises(InputError, match=message):
        train("ppo", PENDULUM, tmp_path / "c", init_from=tmp_path / "a", **settings)


def test_a_runs_config_repeats_it_also_with_a_model_but_an_edit_is_checked(tmp_path):
    brief = {**BRIEF, "warmup_steps": 4, "batch_size": 4, "model": ActorQCritic}
    first = train("td3", PENDULUM, tmp_path / "a", **brief)
    again = {"model": ActorQCritic, "config": tmp_path / "a" / "config.json"}
    second = train("td3", PENDULUM, tmp_path / "b", **again)
    assert config_of(tmp_path / "b")["hidden_sizes"] == [256, 256]
    assert first.steps == second.steps == 8

    edited, by_hand = {**config_of(tmp_path / "a"), "hidden_sizes": [8]}, {"weight_decay": 0.01}
    for content, name in [(edited, "hidden_sizes"), (by_hand, "weight_decay")]:
        (tmp_path / "c.json").write_text(json.dumps(content))
        with pytest.raises(InputError, match=name):
            train("td3", PENDULUM, tmp_path / "c", model=ActorQCritic, config=tmp_path / "c.json")


def test_a_stored_run_with_idle_settings_loads_and_resumes_as_it_was_trained(tmp_path):
    def model(observation_space, action_space):
        return ActorCritic(observation_space, action_space, seed=0)

    idle = {"recurrent": True, "hidden_sizes": [8], "weight_decay": 0.5}
    agents = []
    for name, settings in [("plain", {}), ("idle", idle)]:
        run_dir = tmp_path / name
        train("ppo", CART, run_dir, model=model, **BRIEF_PPO)
        (run_dir / "config.json").write_text(json.dumps({**config_of(run_dir), **settings}))
        assert parl_algos.load(run_dir, model).state_size == 0
        agents.append(train("ppo", CART, run_dir, model=model, resume=True, steps=16, **settings))
    assert same_weights(*(agent.get_weights() for agent in agents))


# These act on the run around the agent, and have tests of their own.
OF_THE_RUN = {
    *("steps", "subprocesses", "collectors", "cluster", "threads", "device", "max_policy_lag"),
    *("checkpoint_every", "eval_every", "eval_episodes", "eval_seed", "stop_at_return"),
    *("maximize", "minimize", "log_info", "lr_schedule", "dataset", "action_space", "demos"),
}
OF_IMAGES = {"center_frames", "any_image_layout", "images_by_bounds"}
# What turns on the feature that a setting belongs to.
SWITCHES = {
    "weight_decay": {"optimizer": "adamw"},
    "lstm_size": {"recurrent": True},
    "sequence_length": {"recurrent": True, "sequence_length": 4},
    "noise_theta": {"noise": "ou"},
}
OTHER_VALUES = {"optimizer": "sgd", "activation": "elu", "noise": "ou"}
OTHER_VALUES |= {"hidden_sizes": (5,), "critic_sizes": (5,)}


def other_value(name, value):
    if name in OTHER_VALUES:
        return OTHER_VALUES[name]
    if isinstance(value, bool):
        return not value
    if isinstance(value, int):
        return value - 1 if value > 2 else value + 1
    return value / 2 if value else (-0.5 if name == "entropy_coeff" else 0.5)


def contents(thing, seen):
    """Yield every number, text and array that can be reached from one of the package's objects."""
    if isinstance(thing, paddle.Tensor | np.ndarray):
        yield str(thing.shape), np.asarray(thing).tobytes()
    elif isinstance(thing, str | float | int | None):
        yield repr(thing)
    elif id(thing) not in seen:
        seen[id(thing)] = thing
        yield type(thing).__name__
        if isinstance(thing, dict):
            parts = thing.values()
        elif isinstance(thing, list | tuple):
            parts = thing
        elif isinstance(thing, paddle.nn.Layer):  # Its generated name differs from run to run.
            public = [v for k, v in vars(thing).items() if isinstance(v, str) and "name" not in k]
            parts = [*public, *thing.parameters(), *thing.children()]
        else:
            is_ours = type(thing).__module__.startswith("parl_algos")
            parts = getattr(thing, "__dict__", {}).values() if is_ours else ()
        for part in parts:
            yield from contents(part, seen)


class Built(Exception):
    pass


@pytest.mark.slow
@pytest.mark.parametrize("algo", ALGORITHMS)
def test_every_setting_changes_the_agent_or_its_feed_or_is_refused(tmp_path, monkeypatch, algo):
    kind = recipes()[algo]
    env, small = small_run(algo, tmp_path)
    if algo in ("ppo", "a2c", "impala", "reinforce"):
        env = PENDULUM
    elif algo in ("mappo", "maddpg"):
        small["env_kwargs"] = {"continuous": True}
    small.update({"memory_size": 64} if "batch_size" in small and "warmup_steps" in small else {})
    build_feed = kind.build_feed

    def stop_once_built(recipe, agent, vector, *arguments):
        feed = build_feed(recipe, agent, vector, *arguments)
        raise Built(recipe, list(contents([agent, feed], seen={id(vector): vector})))

    def built(**settings):
        with pytest.raises(Built) as raised:
            train(algo, env, tmp_path / "run", **{**small, **settings})
        return raised.value.args

    monkeypatch.setattr(kind, "build_feed", stop_once_built)
    usual = built()
    assert built()[1] == usual[1]
    names = {field.name for field in dataclasses.fields(kind)} - OF_THE_RUN - OF_IMAGES
    if algo == "cql":  # It plays no steps, and its memory is the data set.
        names -= {"num_envs", "memory_size"}
    names -= {"strict_rows"}  # It acts only on rows that are false, which have tests of their own.
    names -= {"encoder", "critic_only"}  # They name code and keys, and have tests of their own.
    names -= {"board_channels", "entropy_share"}  # Refused once the feed is built; see below.
    names -= {"lr_decay"}  # The run applies it, as it does lr_schedule.
    ignored = []
    for name in sorted(names):
        try:
            switch = SWITCHES.get(name, {})
            recipe, before = built(**switch) if switch else usual
            changed = {**switch, name: other_value(name, getattr(recipe, name))}
            if built(**changed)[1] == before:
                ignored.append(name)
        except InputError as error:
            causes = [name, *SWITCHES.get(name, {}), *(["goal"] if name == "her_goals" else [])]
            if not re.search("|".join(causes), str(error)):
                raise
    assert not ignored


@pytest.mark.parametrize(
    ("algo", "task", "name", "by_steps"),
    [
        ("dqn", "atari", "epsilon_steps", {10_000_000: 250_000, 100_000: 20_000}),
        ("dqn", "classic", "epsilon_steps", {10_000_000: 2_000_000, 100: 20}),
        ("cql", "mujoco", "policy_eval_start", {1_000_000: 40_000, 10_000: 2_000}),
    ],
)
def test_a_default_number_of_steps_is_a_share_of_a_short_run(algo, task, name, by_steps):
    for steps, expected in by_steps.items():
        given = {"steps": steps, "dataset": "a.npz"}
        assert getattr(with_defaults(recipes()[algo], ["any", task], given), name) == expected
        chosen = with_defaults(recipes()[algo], ["any", task], {**given, name: 300_000})
        assert getattr(chosen, name) == 300_000


def test_every_built_in_recipe_is_public():
    for algo in ALGORITHMS:
        kind = recipes()[algo]
        assert kind.__name__ in run.__all__
        assert getattr(run, kind.__name__) is kind


def learned_temperature(name, setup):
    return None if setup.recipe.alpha is None else "needs a learned temperature; leave out alpha"


@dataclass(frozen=True, kw_only=True)
class SlowSAC(SACRecipe):
    defaults: ClassVar = {"any": {"batch_size": 4}, "continuous": {"warmup_steps": 2}}

    slowness: float = setting(2.0, "Divides the critic's rate.", needs=learned_temperature)

    def build_algorithm(self, model, rng):
        slower = dataclasses.replace(self, critic_lr=self.critic_lr / self.slowness)
        return SACRecipe.build_algorithm(slower, model, rng)


def test_a_subclass_of_a_built_in_recipe_trains_resumes_and_loads(tmp_path):
    common = {"hidden_sizes": 8, "eval_every": 0}
    train(SlowSAC, PENDULUM, tmp_path / "own", steps=10, slowness=4, **common)
    own = train(SlowSAC, PENDULUM, tmp_path / "own", steps=16, resume=True)
    spelled_out = {"batch_size": 4, "warmup_steps": 2, "critic_lr": SACRecipe.critic_lr / 4}
    ready = train("sac", PENDULUM, tmp_path / "ready", steps=16, **spelled_out, **common)
    assert same_weights(own.get_weights(), ready.get_weights())
    assert same_weights(parl_algos.load(tmp_path / "own").get_weights(), ready.get_weights())
    with pytest.raises(InputError, match=r"slowness=4\.0 needs a learned temperature"):
        train(SlowSAC, PENDULUM, tmp_path / "fixed", slowness=4, alpha=0.2)


def test_a_subclass_changes_only_the_defaults_that_it_lists_and_those_on_every_task():
    @dataclass(frozen=True, kw_only=True)
    class Variant(PPORecipe):
        defaults: ClassVar = {"any": {"lr": 0.5}, "continuous": {"steps": 7}}
        rollout_steps: int = setting(512, "Longer.")

    class Further(Variant):
        defaults: ClassVar = {"mujoco": {"epochs": 3}}

    mujoco, atari = ["any", "continuous", "mujoco"], ["any", "atari"]
    for kind, tasks, changed in [
        (Variant, mujoco, {"steps": 7}),
        (Variant, atari, {}),
        (Further, mujoco, {"steps": 7, "epochs": 3}),
    ]:
        inherited = vars(with_defaults(PPORecipe, tasks, {}))
        expected = {**inherited, "lr": 0.5, "rollout_steps": 512, **changed}
        assert vars(with_defaults(kind, tasks, {})) == expected


@pytest.mark.parametrize(
    ("body", "message"),
    [
        ({"lr": 0.5}, "Variant.lr = 0.5 changes no setting. Write defaults = "),
        ({"defaults": {"lr": 0.5}}, "keys of Variant.defaults are kinds of task .* got 'lr'"),
        ({"defaults": {"atari": {"epoch": 3}}}, "has 'epoch', which is none .* 'epochs'"),
    ],
)
def test_a_default_that_no_run_would_get_is_refused(tmp_path, body, message):
    with pytest.raises(InputError, match=message):
        train(type("Variant", (PPORecipe,), body), CART, tmp_path)


@pytest.mark.parametrize(
    ("algo", "setting", "cause"),
    [("ppo", {"board_channels": 8}, "is a board"), ("sac", {"entropy_share": 0.5}, "no discrete")],
)
def test_a_setting_for_other_spaces_is_refused(tmp_path, algo, setting, cause):
    with pytest.raises(InputError, match=f"would do nothing: .*{cause}"):
        train(algo, PENDULUM, tmp_path, steps=1, **setting)
