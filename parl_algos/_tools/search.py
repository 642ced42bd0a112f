"""Ask Optuna what to try next, and which trial to give up.

A study's own file is its only record, so each question builds Optuna's study anew, in memory.
"""

import contextlib
import warnings
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import optuna
from optuna.distributions import (
    BaseDistribution,
    CategoricalDistribution,
    FloatDistribution,
    IntDistribution,
)
from optuna.trial import FrozenTrial, TrialState, create_trial

from parl_algos._recipes.ranges import Range, SearchSpace
from parl_algos._runs.study import Evaluations, Trial

_RANDOM_TRIALS = 8
_TRIALS_BEFORE_PRUNING = 5
# Most good settings show nothing yet at their first evaluation.
_FIRST_PRUNING_EVALUATION = 2
_STATES = {
    "running": TrialState.RUNNING,
    "finished": TrialState.COMPLETE,
    "pruned": TrialState.PRUNED,
    # The sampler would forget a failed trial, and try its like again. This ranks it last.
    "failed": TrialState.PRUNED,
}


def suggest(space: SearchSpace, trials: Sequence[Trial], seed: int) -> dict[str, Any]:
    """Return the next trial's settings, by the tree-structured Parzen estimator."""
    own_seed = int(np.random.default_rng([seed, len(trials)]).integers(2**31))
    with _quietly():
        sampler = optuna.samplers.TPESampler(n_startup_trials=_RANDOM_TRIALS, seed=own_seed)
        study = optuna.create_study(direction="maximize", sampler=sampler)
        study.add_trials(_frozen(trial, space) for trial in trials)
        drawn = study.ask(_distributions(space)).params
    return {name: _setting(values, drawn[name]) for name, values in space.items()}


def should_prune(evaluations: Evaluations, trials: Sequence[Trial]) -> bool:
    """Say whether the best evaluation so far is below the finished trials' median at that point."""
    pruner = optuna.pruners.MedianPruner(_TRIALS_BEFORE_PRUNING, _FIRST_PRUNING_EVALUATION)
    with _quietly():
        study = optuna.create_study(direction="maximize")
        study.add_trials(_frozen(trial, {}) for trial in trials)
        return pruner.prune(study, _frozen(Trial(len(trials), {}, evaluations=evaluations), {}))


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
    if isinstance(drawn, int):
        return drawn
    # People read and copy these, and a fourth digit changes no run for the better.
    return (
        min(max(float(f"{drawn:.3g}"), values["low"]), values["high"]) if values["log"] else drawn
    )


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
