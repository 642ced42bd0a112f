"""How far a policy is from the logged actions that it was not trained on."""

import math

import numpy as np

from parl_algos._base.nest import leaves, take_rows
from parl_algos.agents import PolicyAgent
from parl_algos.agents.recorded import best_actions
from parl_algos.data import Experience
from parl_algos.data.actions import MASK
from parl_algos.run.loop import BuiltInCallback, Run
from parl_algos.run.store.tables import HELD_OUT_ERROR

_MOST_ROWS = 4096
_USUAL_INTERVAL = 500


class HeldOutError(BuiltInCallback):
    """Logs :func:`action_error` at intervals and at the end, and keeps it among the losses."""

    def __init__(self, rows: Experience) -> None:
        stride = math.ceil(len(rows.reward) / _MOST_ROWS)
        self._rows = take_rows(rows, np.arange(0, len(rows.reward), stride))

    def on_update(self, run: Run) -> None:
        if run.passed_multiple_of(_USUAL_INTERVAL) or run.step >= run.settings.steps:
            run.losses[HELD_OUT_ERROR] = action_error(run.agent, self._rows)
            run.log(HELD_OUT_ERROR, run.losses[HELD_OUT_ERROR])


def action_error(agent: PolicyAgent, rows: Experience) -> float:
    """Return the mean error of an action's numbers, for rows in the policy's units.

    A wrong choice counts as 1, and a continuous number by its error's share of its range.
    """
    actions = best_actions(agent, rows.obs, dict(rows.extras).get(MASK))
    predicted = agent.as_actor().head.from_env(actions)
    errors = []
    for ours, logged in zip(leaves(predicted), leaves(rows.action), strict=True):
        error = abs(ours - logged) / 2 if ours.dtype.kind == "f" else ours != logged
        errors.append(error.reshape(len(error), -1))
    return float(np.concatenate(errors, axis=1).mean())
