"""From a name to a recipe or a setting, with what other libraries call ours."""

import dataclasses
import importlib
import sys
from collections.abc import Callable, Collection, Mapping
from typing import Any, TypeVar

from parl_algos._base.attributes import own_attributes
from parl_algos._base.checks import import_named, suggestion
from parl_algos._base.messages import option
from parl_algos.errors import InputError, InputTypeError
from parl_algos.run.recipes.base import Recipe, offered_settings
from parl_algos.run.recipes.needs import check_defaults

_ENTROPY = "with the opposite sign: -0.01 rewards entropy as 0.01 does elsewhere"
_BY_MEANING = {
    ("entropy_coeff", _ENTROPY): "ent_coef ent_coeff entropy_coef entropy_weight entropy_cost",
    ("alpha", ""): "ent_coef temperature",
    ("vf_loss_coeff", "which weighs half the squared error"): "vf_coef value_loss_coef vf_coeff",
    ("steps", ""): "total_timesteps total_steps timesteps n_timesteps train_total_steps max_steps",
    ("rollout_steps", ""): "n_steps num_steps step_nums sample_batch_steps rollout_fragment_length",
    ("n_step", ""): "n_steps nstep estimation_step",
    ("num_envs", ""): "n_envs env_num",
    ("lr", ""): "learning_rate initial_lr start_lr",
    ("actor_lr", "and the critic has a rate of its own"): "learning_rate lr policy_lr",
    ("critic_lr", ""): "q_lr",
    ("lr_decay", ""): "anneal_lr",
    ("epochs", ""): "n_epochs update_epochs num_sgd_iter ppo_epoch",
    ("batch_size", "in rows"): "minibatch_size num_minibatches sgd_minibatch_size",
    ("clip_param", ""): "clip_range clip_coef eps_clip",
    ("clip_value_loss", "which is on or off, and uses clip_param"): "clip_range_vf clip_vloss",
    ("normalize_advantages", ""): "normalize_advantage norm_adv",
    ("normalize_obs", ""): "norm_obs normalize",
    ("normalize_reward", ""): "norm_reward",
    ("gae_lambda", ""): "lambda lam",
    ("gamma", ""): "discount discount_factor",
    ("memory_size", ""): "buffer_size replay_size",
    ("warmup_steps", ""): "learning_starts start_timesteps start_steps",
    ("updates_per_step", "which is gradient_steps / train_freq"): "gradient_steps train_freq",
    ("target_every", "in updates"): "target_update_interval target_network_frequency",
    ("epsilon_steps", "in steps"): "exploration_fraction",
    ("epsilon_start", ""): "exploration_initial_eps start_e",
    ("epsilon_end", ""): "exploration_final_eps end_e",
    ("her_goals", ""): "n_sampled_goal replay_buffer_class",
    ("noise_sigma", ""): "action_noise expl_noise exploration_noise",
    ("policy_freq", ""): "policy_delay policy_frequency",
    ("policy_noise", ""): "target_policy_noise",
    ("noise_clip", ""): "target_noise_clip",
    ("hidden_sizes", "such as 64,64"): "net_arch policy_kwargs",
    ("activation", "by name"): "activation_fn",
    ("optimizer", "by name"): "optimizer_class",
    ("stop_at_return", ""): "reward_threshold",
    ("log_info", ""): "info_keywords",
    ("initial_log_std", ""): "log_std_init",
    ("eval_every", ""): "eval_freq",
    ("eval_episodes", ""): "n_eval_episodes",
    ("checkpoint_every", ""): "save_freq",
}

_RecipeClass = TypeVar("_RecipeClass", bound=type[Recipe])
_READY = (
    *("ppo", "a2c", "impala", "reinforce"),
    *("dqn", "qrdqn", "ddpg", "td3", "td7", "sac", "tqc", "crossq", "oac"),
    *("bc", "iql", "cql"),
    *("mappo", "maddpg", "qmix"),
)
_BUILT_IN_MODULES = ("ppo", "policy_gradient", "dqn", "td3", "sac", "offline", "team")
_REGISTERED: dict[str, type[Recipe]] = {}
_NAMED_BY_MODULE: dict[str, type[Recipe]] = {}


def our_name_for(name: str, settings: Collection[str], *, as_flag: bool = False) -> str:
    """Return " Here it is 'x'." if one of ``settings`` is known as ``name``, or an empty string."""
    for (ours, remark), theirs in _BY_MEANING.items():
        if ours in settings and name in theirs.split():
            spelled = f"--{ours.replace('_', '-')}" if as_flag else ours
            return f" Here it is {spelled!r}{remark and ', '}{remark}."
    return ""


def register_recipe(name: str) -> Callable[[_RecipeClass], _RecipeClass]:
    """Return a decorator that makes a :class:`Recipe` dataclass known to ``train`` and ``load``."""

    def register(recipe: _RecipeClass) -> _RecipeClass:
        _REGISTERED[name.lower()] = recipe
        return recipe

    return register


def recipes() -> dict[str, type[Recipe]]:
    """Return every registered recipe by name, the built-in ones first."""
    for module in _BUILT_IN_MODULES:
        importlib.import_module(f"parl_algos.run.recipes.{module}")
    return {name: _REGISTERED[name] for name in (*_READY, *_REGISTERED)}


def algorithms_with(setting: str) -> str:
    """Return " It is for a, b.", of the built-in algorithms that have a setting, or nothing."""
    known = recipes()
    names = [
        name
        for name in _READY
        if any(each.name == setting for each in offered_settings(known[name]))
    ]
    return f" It is for {', '.join(names)}." if names else ""


def name_algorithm(algo: str | type[Recipe]) -> str:
    """Return the name that a run stores for ``algo``, which the user gave, so it is imported."""
    found: object
    if isinstance(algo, type):
        name, found = f"{algo.__module__}:{algo.__qualname__}", algo
    elif ":" in str(algo):
        importlib.import_module(
            "parl_algos.ops.backend"
        )  # Before the user's module imports Paddle.
        name, found = str(algo), import_named("algo", str(algo), "mine:MyRecipe")
    else:
        _checked(algo, find_recipe(algo))
        return algo.lower()
    _NAMED_BY_MODULE[name] = _checked(name, found)
    return name


def adopt_recipe(name: str, recipe: type[Recipe]) -> None:
    """Know a recipe by the name that it has in the process that sent it."""
    (_NAMED_BY_MODULE if ":" in name else _REGISTERED)[name] = recipe


def find_recipe(algo: str) -> type[Recipe]:
    """Return the recipe of a name, which may come from a file: no user's code is imported."""
    found = known_recipe(str(algo))
    if found is not None:
        return found
    if ":" in str(algo):
        name = "module:Recipe" if algo.startswith("__main__:") else algo
        raise InputError(
            "the run used an algorithm of its own, and nothing is imported because a file says so. "
            f"Name it again: {option('algo', name)}"
        )
    hint = suggestion(str(algo).lower(), recipes())
    raise InputError(
        f"algo must be one of {', '.join(recipes())}, or module:Recipe, got {algo!r}.{hint}"
    )


def known_recipe(algo: str) -> type[Recipe] | None:
    """Return the recipe of a name, if it is registered or its module is imported already."""
    if ":" not in algo:
        return recipes().get(algo.lower())
    if algo in _NAMED_BY_MODULE:
        return _NAMED_BY_MODULE[algo]
    module, _, name = algo.partition(":")
    found = own_attributes(sys.modules.get(module)).get(name)
    return found if isinstance(found, type) and issubclass(found, Recipe) else None


def same_algorithm(stored: str, given: str) -> bool:
    """Say whether two names stand for one recipe, which may have moved to another module."""
    if known_recipe(stored) is find_recipe(given):
        return True
    return ":" in stored and stored.partition(":")[2] == find_recipe(given).__qualname__


def read_settings(algo: str, settings: Mapping[str, object]) -> dict[str, Any]:
    """Check and convert some of an algorithm's settings."""
    fields = {field.name: field for field in dataclasses.fields(find_recipe(algo))}
    for name in settings.keys() - fields.keys():
        hint = our_name_for(name, fields) or algorithms_with(name) or suggestion(name, fields)
        hint = hint or f" The command `parl-algos train {algo} --help` lists them all."
        raise InputError(f"{algo} has no setting {name!r}.{hint}")
    return {name: fields[name].metadata["read"](name, value) for name, value in settings.items()}


def _checked(name: str, found: object) -> type[Recipe]:
    if not (isinstance(found, type) and issubclass(found, Recipe)):
        raise InputTypeError(
            f"algo {name!r} must be a subclass of RolloutRecipe, ReplayRecipe or Recipe, "
            f"got {found!r:.80}"
        )
    if any(isinstance(value, dataclasses.Field) for value in vars(found).values()):
        raise InputTypeError(
            f"{found.__name__} declares settings, so it needs "
            "@dataclass(frozen=True, kw_only=True) above it"
        )
    for field in dataclasses.fields(found):
        if "read" not in field.metadata:
            raise InputTypeError(
                f"{found.__name__}.{field.name} must be declared as setting(default, help)"
            )
    if "build_noise" in dir(found):
        raise InputTypeError(
            f"{found.__name__} defines build_noise, which would never be called; name it "
            "build_exploration"
        )
    check_defaults(found)
    return found
