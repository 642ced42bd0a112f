"""Settle a study: a new one's space and fixed settings, and what a resumed one must keep."""

import contextlib
import dataclasses
import math
import os
import random
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any, cast

from parl_algos._base.atomic import StrPath
from parl_algos._base.spelling import option
from parl_algos._recipes.needs import Setup, check_search
from parl_algos._recipes.ranges import SearchSpace, declared_space, landmarks, read_space
from parl_algos._runs.code_names import is_code, name_code
from parl_algos._runs.config import network_settings, read_json
from parl_algos._runs.env_kwargs import as_json
from parl_algos._runs.folder import RunFolder
from parl_algos._runs.study import STUDY_FILE, Study
from parl_algos.errors import InputError, InputTypeError, UserError
from parl_algos.run._identity import TASK_KEYS, another_task
from parl_algos.run._request import Request
from parl_algos.run._settle import plan_new_run, plan_resumed_run, settle_recipe

_EVALUATIONS = 5
_COMBINATIONS_TO_CHECK = 200
_MAY_CHANGE = ("threads", "device", "cluster", "checkpoint_every")
_ABOUT = ("format_version", "algo", *TASK_KEYS, "init_from")

SpaceLike = StrPath | Mapping[str, object]


class StudyPlan:
    """What a study's runs have in common. Making this checks it, and writes nothing.

    Attributes:
        request: What the user has fixed, with no default.
        setup: A run with just those settings.
        fixed: The same as a config file's content.
    """

    def __init__(self, request: Request) -> None:
        plan = plan_new_run(request)
        self.request = request
        self.setup = cast(Setup, plan.setup)
        self._kinds = plan.kinds
        content = plan.config.content()
        content["model"] = None if request.model is None else name_code(request.model)
        about = [name for name in _ABOUT if content.get(name)]
        self.fixed = {name: content[name] for name in (*about, *request.settings)}

    def shared_request(self, study: Study) -> Request:
        """Give all runs the same steps, and evaluations often enough to prune by."""
        request = self.request.with_settings(**{**study.older_defaults, **self.request.settings})
        steps = request.settings.get("steps", self.setup.recipe.steps)
        eval_every = request.settings.get("eval_every", math.ceil(steps / _EVALUATIONS))
        if not eval_every:
            raise InputError(
                f"trials are scored by their evaluations, so {option('eval_every')} cannot be 0"
            )
        return request.with_settings(steps=steps, eval_every=eval_every)

    def is_usable(self, settings: Mapping[str, Any]) -> bool:
        """Say whether ``settings`` fit each other and the fixed ones."""
        return self._objection_to(settings) is None

    def default_space(self, given: Collection[str]) -> SearchSpace:
        """Return what the recipe declares, less the settings that are ``given`` or of no use."""
        algo = self.request.algo
        initial_config = self.setup.initial_config
        taken_over = network_settings(algo, initial_config) if initial_config else {}
        free = {}
        for name, values in declared_space(algo).items():
            if name not in given and name not in taken_over:
                own = read_space(algo, {name: values}, algo)
                with contextlib.suppress(InputError):  # Such as the noise, with a data set.
                    check_search(self.setup, landmarks(own))
                    free.update(own)
        space = read_space(algo, free, f"beside those that are given, {algo}")
        self._check_some_fit(landmarks(space), f"the default space of {algo}")
        return space

    def users_space(self, space: SpaceLike, given: Collection[str]) -> SearchSpace:
        """Read a space, and refuse one with a value that no trial would get."""
        where, found = self._read_space(space)
        for name in found.keys() & given:
            raise InputError(
                f"{name} is in {where}, and {option(name, self.request.settings[name])} holds it "
                "fixed. Leave one of the two out."
            )
        tried = landmarks(found)
        try:
            check_search(self.setup, tried)
        except UserError as error:
            raise InputError(f"{where}: {error}") from error
        self._check_some_fit(tried, where)
        for name, values in found.items():
            for value in values if isinstance(values, list) else ():
                self._check_some_fit({**tried, name: [value]}, where)
        return found

    def resumed(self, study: Study, space: SpaceLike | None) -> Study:
        """Return ``study`` as it goes on, unless its next trials would be unlike its first."""
        differences = self.request.code.differences(study.fixed, self.fixed)
        if differences and not self.request.same_task:
            raise another_task(f"the study of {study.path / STUDY_FILE}", differences)
        settings = self.request.settings
        # Code that the study had too, such as a schedule, was compared as a part of the task.
        compared = [
            name
            for name in settings
            if callable(settings[name]) and is_code(str(study.fixed.get(name)))
        ]
        names = ["init_from", *(name for name in settings if name not in compared)]
        names += [] if "model" in study.fixed else ["model"]
        pairs = {name: (study.fixed.get(name), self.fixed.get(name)) for name in names}
        if space is not None:
            pairs["space"] = study.space, self._read_space(space)[1]
        for name, (stored, given) in pairs.items():
            if stored != given and name not in _MAY_CHANGE:
                raise InputError(
                    f"a resumed study cannot change {name}: {study.path / STUDY_FILE} has "
                    f"{stored!r:.200}, got {given!r:.200}. Keep it, or choose another "
                    f"{option('study_dir')}."
                )
        older_defaults = {**study.older_defaults, **self._changed_defaults(study)}
        return dataclasses.replace(study, fixed=self.fixed, older_defaults=older_defaults)

    def _changed_defaults(self, study: Study) -> dict[str, Any]:
        """Return the settings in which a trial's run differs from one that began today."""
        begun = [each for each in study.trials if RunFolder(study.run_dir(each)).config.is_file()]
        if not begun:
            return {}
        trial = begun[0]
        folder = RunFolder(study.run_dir(trial))
        request = self.shared_request(study).with_settings(**trial.settings)
        # Without settings, this compares the task alone.
        then = plan_resumed_run(
            dataclasses.replace(self.request, settings={}), folder
        ).config.recipe
        today = settle_recipe(request, self._kinds, self.setup.initial_config)
        changed = {}
        for field in dataclasses.fields(today):
            name = field.name
            old = vars(then)[name]
            new = vars(today)[name]
            if old == new or name in _MAY_CHANGE or callable(new):
                continue
            if name in self.request.settings or name in trial.settings:
                raise InputError(
                    f"{study.path / STUDY_FILE} has {name}={new!r}, but trial {trial.number} was "
                    f"trained with {old!r}. Put that back, or choose another {option('study_dir')}."
                )
            changed[name] = as_json(old)
        return changed

    def _read_space(self, space: SpaceLike) -> tuple[str, SearchSpace]:
        if isinstance(space, str | os.PathLike):
            content = read_json(Path(space).expanduser(), "space")
            return str(space), read_space(self.request.algo, content, str(space))
        if not isinstance(space, Mapping):
            raise InputTypeError(f"space must be a dict or a file's path, got {space!r:.80}")
        return "space", read_space(self.request.algo, space, "space")

    def _check_some_fit(self, tried: Mapping[str, list[Any]], where: str) -> None:
        """Refuse values of which no combination, among many, makes a recipe."""
        rng = random.Random(0)
        for _ in range(_COMBINATIONS_TO_CHECK):
            error = self._objection_to({name: rng.choice(each) for name, each in tried.items()})
            if error is None:
                return
        raise InputError(f"{where}: {error}") from error

    def _objection_to(self, settings: Mapping[str, Any]) -> UserError | None:
        request = self.request.with_settings(**settings)
        try:
            settle_recipe(request, self._kinds, self.setup.initial_config)
        except UserError as error:
            return error
        return None
