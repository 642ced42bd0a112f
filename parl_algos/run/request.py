"""What ``train`` or ``tune`` was asked for, by arguments and by a config file."""

import dataclasses
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from parl_algos._base.files import StrPath
from parl_algos._base.messages import option
from parl_algos.env.source import EnvLike, WrapperLike, check_wrappers, is_env_object
from parl_algos.errors import InputError
from parl_algos.run.build import ModelLike, check_model_named, with_imported_encoder
from parl_algos.run.identity import TaskCode
from parl_algos.run.recipes.base import Recipe
from parl_algos.run.recipes.needs import other_than_defaults
from parl_algos.run.recipes.registry import find_recipe, name_algorithm, read_settings
from parl_algos.run.recipes.values import flag
from parl_algos.run.store.code_names import NO_ENV, name_code
from parl_algos.run.store.config import check_wrappers_named, exact_values, parse_config, read_json
from parl_algos.run.store.policies import PolicyLike, StoredPolicy, as_start, names_an_agent
from parl_algos.run.task import is_same_environment, stored_eval_env

# What a run finds out by itself, and writes into its own file.
_RECORDS = ("run_id", "atari", "code_values", "left_out")


@dataclasses.dataclass(frozen=True, kw_only=True)
class Request:
    """The user's arguments, checked. ``env_kwargs`` is None where none were given."""

    algo: str
    env: EnvLike | None
    env_kwargs: Mapping[str, Any] | None
    wrappers: Sequence[WrapperLike]
    eval_env: EnvLike | None
    model: ModelLike | None
    settings: Mapping[str, Any]
    init_from: StrPath | StoredPolicy | None
    same_task: bool
    """Whether the user vouches that this is the task of the run to resume."""
    code: TaskCode
    names_cluster: bool
    """Whether ``cluster`` came from the user, and not from a file."""
    asked: frozenset[str]
    """The settings that the user chose. A new run refuses those that would have no effect."""

    @classmethod
    def of(
        cls,
        algo: str | type[Recipe],
        env: EnvLike | None,
        env_kwargs: Mapping[str, Any] | None,
        wrappers: Sequence[WrapperLike] | None,
        eval_env: EnvLike | None,
        model: ModelLike | None,
        settings: Mapping[str, object],
        init_from: PolicyLike | None = None,
        same_task: bool = False,
    ) -> "Request":
        """Check the user's arguments."""
        name = name_algorithm(algo)
        listed = check_wrappers(wrappers)
        checked = read_settings(name, with_imported_encoder(settings))
        return cls(
            algo=name,
            env=env,
            env_kwargs=env_kwargs,
            wrappers=listed,
            eval_env=eval_env,
            model=model,
            settings=checked,
            init_from=as_start(init_from),
            same_task=flag("same_task", same_task),
            code=TaskCode(env, listed, eval_env, model, checked),
            names_cluster="cluster" in settings,
            asked=frozenset(settings),
        )

    def with_settings(self, **settings: object) -> "Request":
        """Return the request with these settings over its own."""
        merged = {**self.settings, **read_settings(self.algo, settings)}
        return dataclasses.replace(self, settings=merged)

    def with_stored_eval_env(self, recorded: str | None, where: str) -> "Request":
        """Return the request with the ``eval_env`` that a file names, unless it has its own."""
        if self.eval_env is not None or recorded is None:
            return self
        eval_env = stored_eval_env(recorded, where)
        code = TaskCode(self.env, self.wrappers, eval_env, self.model, self.settings)
        code.digests |= self.code.digests
        return dataclasses.replace(self, eval_env=eval_env, code=code)

    def over_config_file(self, path: StrPath) -> "Request":
        """Return the request with a file's values wherever it has none of its own."""
        content = read_json(Path(path).expanduser())
        request = self.over_config(content, path)
        chosen = content.keys() & request.settings.keys()
        if "versions" in content:  # A run's own file spells out the defaults.
            chosen &= other_than_defaults(find_recipe(self.algo), request.settings)
        self._check_nothing_is_ignored(content, path)
        return dataclasses.replace(request, asked=self.asked | chosen)

    def over_config(self, content: Mapping[str, Any], path: StrPath) -> "Request":
        """As :meth:`over_config_file`, for what the file at ``path`` holds."""
        about, from_file = parse_config(content, path, self.algo)
        where = f"the run of {path}"
        check_model_named(about.get("model"), self.model, where)
        check_wrappers_named(about.get("wrappers", ()), self.wrappers, where)
        env_kwargs = self.env_kwargs
        if env_kwargs is None and "env_kwargs" in about and self._may_be_on(about.get("env")):
            env_kwargs = exact_values(about["env_kwargs"], about.get("env_literals", {}))
        init_from = self.init_from
        if init_from is None and about.get("init_from"):
            init_from = stored_start(about["init_from"], where)
        return dataclasses.replace(
            self.with_stored_eval_env(about.get("eval_env"), where),
            env_kwargs=env_kwargs,
            settings={**from_file, **self.settings},
            init_from=init_from,
        )

    def _may_be_on(self, recorded: str | None) -> bool:
        """Say whether a file's ``env`` can be this one. A lambda's name is not known yet."""
        name = NO_ENV if self.env is None else name_code(self.env)
        return (
            recorded is None
            or "<lambda>" in name
            or is_env_object(self.env)
            or is_same_environment(recorded, name)
        )

    def _check_nothing_is_ignored(self, content: Mapping[str, Any], path: StrPath) -> None:
        """Refuse a key that would have no effect. A run's own file may serve another task."""
        is_from_a_run = "format_version" in content
        records = [key for key in _RECORDS if key in content]
        if records and not is_from_a_run:
            raise InputError(f"{path}: {records[0]} is no setting; delete it")
        if self._may_be_on(content.get("env")):
            return
        mismatch = f"{path} is for {content['env']}, and this run is on {name_code(self.env)}"
        if not is_from_a_run:
            raise InputError(f'{mismatch}. Train on that, or delete "env" from the file.')
        if content.get("env_kwargs") and self.env_kwargs is None:
            raise InputError(
                f"{mismatch}, which its env_kwargs may not suit. Pass those that it is to get, or "
                f"{option('env_kwargs', {})} for none."
            )


def stored_start(recorded: str, where: str) -> str:
    """Return the path that a file has for ``init_from``."""
    if names_an_agent(recorded):
        raise InputError(
            f"{where} started from an agent, which it does not keep. Pass {option('init_from')} "
            "again."
        )
    return recorded
