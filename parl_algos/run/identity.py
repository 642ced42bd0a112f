"""Know a run's task again: by the names of its code, and by hashes of the values in that code."""

import contextlib
import inspect
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from gymnasium.envs.registration import EnvSpec

from parl_algos._base.attributes import own_attributes
from parl_algos._base.checks import import_named
from parl_algos._base.messages import option
from parl_algos.env.legacy_gym import all_layers
from parl_algos.env.lookup import resolve
from parl_algos.env.source import EnvLike, Source, WrapperLike, is_env_object
from parl_algos.errors import InputError
from parl_algos.run.build import import_model
from parl_algos.run.store.code_names import (
    bare_name,
    fits_version_1,
    may_be_same,
    name_code,
    names_in,
    without_arguments,
)
from parl_algos.run.store.fingerprints import (
    digest_of,
    ignore_own_changes,
    only_calls_a_class,
    slow_hash,
)
from parl_algos.run.task import is_same_environment

TASK_KEYS = ("env", "env_kwargs", "env_literals", "wrappers", "eval_env", "model", "code_values")
"""The keys of a config that say what its task is."""
_ENVIRONMENTS = ("env", "eval_env")
_PUBLISHED_ENVIRONMENTS = ("gymnasium.", "ale_py.")


class TaskCode:
    """The user's code in a request, and digests of its values from before it was first run.

    The processes of seeds and trials get these with the request, so all of them record the same.
    """

    def __init__(
        self,
        env: EnvLike | None,
        wrappers: Sequence[WrapperLike],
        eval_env: EnvLike | None = None,
        model: object = None,
        settings: Mapping[str, object] | None = None,
    ) -> None:
        self._code: dict[str, object] = {"env": _code_of_environment(env)}
        self._code["eval_env"] = None if eval_env is None else _code_of_environment(eval_env)
        self._code["model"] = import_model(model) if isinstance(model, str) else model
        for i, wrapper in enumerate(wrappers):
            if isinstance(wrapper, str):
                self._code[f"wrappers.{i}"] = import_named("wrapper", wrapper, "mine:Shaped")
            else:
                self._code[f"wrappers.{i}"] = wrapper
        self._code |= {name: value for name, value in (settings or {}).items() if callable(value)}
        self.digests: dict[str, str] = {}
        for key, code in self._code.items():
            # Such a lambda is recorded under its class's name.
            is_named = key in (*_ENVIRONMENTS, "model") and only_calls_a_class(code)
            if code is not None and not is_named and (digest := digest_of(code)):
                self.digests[key] = digest

    def hashes(self, env_name: str) -> dict[str, str]:
        """Return a config's ``code_values``, for a run whose environment has this name."""
        salt = bare_name(env_name)
        return {key: slow_hash(digest, f"{salt} {key}") for key, digest in self.digests.items()}

    @contextlib.contextmanager
    def running(self) -> Iterator[None]:
        """Take nothing that changes inside the block, such as a log, for a change of the task."""
        try:
            yield
        finally:
            for key, digest in self.digests.items():
                ignore_own_changes(self._code[key], digest)

    def differences(self, stored: Mapping[str, Any], given: Mapping[str, Any]) -> dict[str, str]:
        """Say, by key, how the task of two configs' contents differs. No value is shown.

        ``stored`` is as its file has it, and ``given`` names this code.
        """
        found = {}
        if keys := other_arguments(stored.get("env_kwargs"), given.get("env_kwargs")):
            found["env_kwargs"] = f"its env_kwargs differ in {keys}"
        counts = [len(config.get("wrappers", ())) for config in (stored, given)]
        if counts[0] != counts[1]:
            found["wrappers"] = f"it had {counts[0]} wrappers, and this has {counts[1]}"
        if bool(stored.get("eval_env")) != bool(given.get("eval_env")):
            found["eval_env"] = "only one of the two has an eval_env"
        given_names = names_in(given)
        for key, name in names_in(stored).items():
            if key not in given_names or key in found:
                continue
            what = "wrapper" if key.startswith("wrappers.") else key
            is_same = is_same_environment if key in _ENVIRONMENTS else may_be_same
            shown = without_arguments(name)
            if not is_same(name, given_names[key]):
                found[key] = f"its {what} was {shown}, and this is {given_names[key]}"
            elif not self._has_values_of(stored, key, name):
                found[key] = f"its {what} {shown} used other values, or has been edited"
        return found

    def _has_values_of(self, stored: Mapping[str, Any], key: str, name: str) -> bool:
        if self._code.get(key) is None and key not in _ENVIRONMENTS:
            return True  # It was not given, and the run asks for it before it starts.
        recorded = stored.get("code_values", {}).get(key)
        if stored.get("format_version", 1) == 1:
            return fits_version_1(self._code[key], name, recorded)
        return recorded == self.hashes(stored["env"]).get(key)


def check_same_encoder(stored: Mapping[str, Any], encoder: object, where: str) -> None:
    """Refuse another encoder than that of a ``stored`` config, though its weights may fit.

    Its module may have changed. A policy file has no hash, so there only the name tells.
    """
    recorded, given = stored["encoder"], name_code(encoder)
    if bare_name(recorded) != bare_name(given) and not may_be_same(recorded, given):
        raise InputError(
            f"{where} had the encoder {recorded}, and this is {given}. Give what it had, under "
            "that name"
        )
    recorded_values = stored.get("code_values", {}).get("encoder")
    code = TaskCode(None, (), settings={"encoder": encoder})
    if recorded_values and recorded_values != code.hashes(stored["env"]).get("encoder"):
        raise InputError(
            f"{where} had the encoder {recorded} with other values. Give those that it had"
        )


def other_arguments(first: Mapping[str, Any] | None, second: Mapping[str, Any] | None) -> str:
    """Return the keys in which two ``env_kwargs`` differ. Their values may be secrets."""
    first = first or {}
    second = second or {}
    shared = first.keys() & second.keys()
    keys = (first.keys() ^ second.keys()) | {key for key in shared if first[key] != second[key]}
    return ", ".join(map(repr, sorted(keys)))


def another_task(where: str, differences: Mapping[str, str]) -> InputError:
    """Return the refusal to go on with a run or a study under another task."""
    return InputError(
        f"{option('resume')} cannot change {next(iter(differences)).partition('.')[0]}: {where} "
        f"was on another task ({'; '.join(differences.values())}). Give what it had, or start anew "
        f"in another folder, where {option('init_from')} can take its policy. If the task is the "
        f"same and its scores compare, as after a rename, add {option('same_task', True)}."
    )


def _code_of_environment(env: EnvLike | None) -> object:
    """Return what an environment's name leaves open: its factory, or how an id was registered."""
    if is_env_object(env):
        return [_arguments_kept_by(layer) for layer in all_layers(env)]
    if not isinstance(env, str):
        return env
    source = resolve(env)
    if not isinstance(source, Source):
        return None
    spec = source.spec
    if spec is None:
        return source.factory if source.name == env and ":" in env else None
    if str(spec.entry_point).startswith(_PUBLISHED_ENVIRONMENTS):
        return None  # Such an id has a version, which changes with the task.
    factory = None if isinstance(spec.entry_point, str) else spec.entry_point
    return [factory, spec.kwargs, spec.max_episode_steps]


def _arguments_kept_by(layer: object) -> dict[str, object]:
    """Return the attributes that are named as its constructor's arguments. Others are its state."""
    attributes = own_attributes(layer)
    names = inspect.signature(type(layer).__init__).parameters.keys() - {"env", "render_mode"}
    kept = {name: value for name, value in attributes.items() if name.lstrip("_") in names}
    spec = attributes.get("spec")
    return {**kept, **spec.kwargs} if isinstance(spec, EnvSpec) else kept
