"""Ask Optuna what to try next, and which trial to give up.

A study's own file is its only record, so each question builds Optuna's study anew, in memory.
"""

import contextlib
import itertools
import warnings
from collections.abc import Callable, Iterator, Sequence
from typing import Any, Literal

import numpy as np
import optuna
from optuna.distributions import (
    BaseDistribution,
    CategoricalDistribution,
    FloatDistribution,
    IntDistribution,
)
from optuna.trial import FrozenTrial, TrialState, create_trial

from parl_algos._base.machine import is_out_of_memory
from parl_algos.run.experiments.study import Evaluations, Range, SearchSpace, Trial, is_inside
from parl_algos.run.recipes.base import Objective

_RANDOM_TRIALS = 8
_TRIALS_BEFORE_PRUNING = 5
_RANDOM_CHANGES = 100
_MOST_GRID_POINTS = 200_000
_BY_RETURN = Objective()
# Most good settings show nothing yet at their first evaluation.
_FIRST_PRUNING_EVALUATION = 2
_STATES = {
    "running": TrialState.RUNNING,
    "finished": TrialState.COMPLETE,
    "pruned": TrialState.PRUNED,
    # The sampler would forget a failed trial, and try its like again. This ranks it last.
    "failed": TrialState.PRUNED,
}


def can_suggest(trials: Sequence[Trial]) -> bool:
    """Say whether enough trials have ended for the next one to be chosen by their scores."""
    running = sum(trial.state == "running" for trial in trials)
    return len(trials) < _RANDOM_TRIALS or running <= len(trials) / 2


def suggest(
    space: SearchSpace,
    trials: Sequence[Trial],
    seed: int,
    objective: Objective = _BY_RETURN,
    is_usable: Callable[[dict[str, Any]], bool] = bool,
) -> dict[str, Any] | None:
    """Return usable settings that no trial has had, or None if the space has no more."""
    # The others were drawn before someone edited the space, and Optuna would refuse them.
    inside = [trial for trial in trials if is_inside(space, trial.settings)]
    tried = {repr([trial.settings[name] for name in space]) for trial in inside}
    rng = np.random.default_rng([seed, len(trials)])
    with _quietly():
        for settings in _candidates(space, inside, objective, rng):
            if repr(list(settings.values())) not in tried and is_usable(settings):
                return settings
    return None


def should_prune(
    evaluations: Evaluations, trials: Sequence[Trial], objective: Objective = _BY_RETURN
) -> bool:
    """Say whether the best evaluation so far is worse than other trials' median at that point.

    Those are the finished ones, and the running ones that have come as far.
    """
    point = evaluations[-1][0]
    rivals = [
        Trial(trial.number, {}, "finished", 0.0, trial.evaluations)
        for trial in trials
        if trial.state == "finished"
        or (trial.state == "running" and point in dict(trial.evaluations))
    ]
    pruner = optuna.pruners.MedianPruner(_TRIALS_BEFORE_PRUNING, _FIRST_PRUNING_EVALUATION)
    with _quietly():
        study = optuna.create_study(direction=_direction(objective))
        study.add_trials(_frozen(trial, {}) for trial in rivals)
        return pruner.prune(study, _frozen(Trial(len(trials), {}, evaluations=evaluations), {}))


def _candidates(
    space: SearchSpace, trials: Sequence[Trial], objective: Objective, rng: np.random.Generator
) -> Iterator[dict[str, Any]]:
    """Yield the sampler's choice, then settings ever further from it, and last all in order."""
    seed = int(rng.integers(2**31))
    at_random = optuna.samplers.RandomSampler(seed)
    by_scores = optuna.samplers.TPESampler(n_startup_trials=_RANDOM_TRIALS // 2, seed=seed)
    sampler = at_random if len(trials) < _RANDOM_TRIALS else by_scores
    study = optuna.create_study(direction=_direction(objective), sampler=sampler)
    # Running out of memory says what else was on the machine, and nothing of the settings' worth.
    ranked = [trial for trial in trials if not is_out_of_memory(trial.error)]
    study.add_trials(_frozen(trial, space) for trial in ranked)
    settings = _ask(study, space)
    yield settings

    study = optuna.create_study(sampler=at_random)
    names = list(space)
    for index in rng.integers(len(names), size=_RANDOM_CHANGES):
        name = names[index]
        settings = {**settings, **_ask(study, {name: space[name]})}
        yield settings

    # With more values of one setting than there are trials, some are sure to be new.
    axes = [_grid_values(values, len(trials) + 1) for values in space.values()]
    for point in itertools.islice(itertools.product(*axes), _MOST_GRID_POINTS):
        yield dict(zip(names, point, strict=True))


def _ask(study: optuna.Study, space: SearchSpace) -> dict[str, Any]:
    drawn = study.ask(_distributions(space)).params
    return {name: _setting(values, drawn[name]) for name, values in space.items()}


def _grid_values(values: Range | list[Any], count: int) -> list[Any]:
    """Return all of a list's values, or ``count`` of a range's if it has so many."""
    if isinstance(values, list):
        return values
    spread = np.linspace(values["low"], values["high"], count).tolist()
    return sorted(set(map(round, spread))) if isinstance(values["low"], int) else spread


def _direction(objective: Objective) -> Literal["maximize", "minimize"]:
    return "maximize" if objective.maximize else "minimize"


def _distributions(space: SearchSpace) -> dict[str, BaseDistribution]:
    return {name: _distribution(values) for name, values in space.items()}


def _distribution(values: Range | list[Any]) -> BaseDistribution:
    if isinstance(values, list):  # By position, since Optuna takes no list as a value.
        return CategoricalDistribution(range(len(values)))
    if isinstance(values["low"], int):
        return IntDistribution(values["low"], int(values["high"]), log=values["log"])
    return FloatDistribution(values["low"], values["high"], log=values["log"])


def _setting(values: Range | list[Any], drawn: Any) -> Any:
    if isinstance(values, list):
        return values[drawn]
    is_wide = values["log"] and values["high"] >= 2 * values["low"]
    if isinstance(drawn, int) or not is_wide:
        return drawn
    # People read and copy these, and a fourth digit changes no run for the better.
    return min(max(float(f"{drawn:.3g}"), values["low"]), values["high"])


def _frozen(trial: Trial, space: SearchSpace) -> FrozenTrial:
    params = {
        name: values.index(trial.settings[name])
        if isinstance(values, list)
        else trial.settings[name]
        for name, values in space.items()
    }
    return create_trial(
        state=_STATES[trial.state],
        value=trial.score,
        params=params,
        distributions=_distributions(space),
        intermediate_values=dict(trial.evaluations),
    )


@contextlib.contextmanager
def _quietly() -> Iterator[None]:
    verbosity = optuna.logging.get_verbosity()
    optuna.logging.set_verbosity(optuna.logging.ERROR)
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", optuna.exceptions.ExperimentalWarning)
            yield
    finally:
        optuna.logging.set_verbosity(verbosity)
