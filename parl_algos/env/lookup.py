"""Find out what an id, a factory or an object stands for, as a source of copies."""

import dataclasses
import difflib
import functools
import importlib
import importlib.util
import pkgutil
import re
from collections.abc import Callable, Sequence
from types import ModuleType

import gymnasium
from gymnasium.envs.registration import (
    EnvSpec,
    find_highest_version,
    parse_env_id,
)

from parl_algos._base.checks import has_method, import_named, require
from parl_algos.env.atari import OneGame, find_game, game_names, with_fixed_frameskip
from parl_algos.env.legacy_gym import (
    core_of,
    legacy_gym,
    restore_numpy_aliases,
)
from parl_algos.env.registry import check_not_retired, portable, registry_of
from parl_algos.env.source import EnvLike, Source, WrapperLike, is_env_object
from parl_algos.errors import InputError, InputTypeError, MissingPackageError

_PETTINGZOO_ID = re.compile(r"(mpe2|pettingzoo\.[a-z]+)\.\w+_v\d+")


def resolve(env: EnvLike) -> Source | tuple[str, float]:
    """Return the source of ``env``, or for an Atari game what ``find_game`` gives."""
    if isinstance(env, Source):
        return env
    if is_env_object(env):
        return Source(f"this {type(core_of(env)).__name__}", lambda: env, is_object=True)
    if not isinstance(env, str):
        if not callable(env):
            raise InputTypeError(
                "env must be an id such as 'CartPole-v1', an environment, or a class or function "
                f"that makes one, such as `lambda: MyEnv()`; got {env!r:.80}"
            )
        return Source(getattr(env, "__name__", "the environment"), env)
    module_name, _, name = env.strip().rpartition(":")
    module = _import(module_name, env) if module_name else None
    gym = legacy_gym()
    in_gym = gym is not None and name in registry_of(gym)
    if not (in_gym and module is gym):
        if game := find_game(name):
            return game
        if spec := _find_spec(name):
            check_not_retired(spec.id)
            if spec.entry_point is None:
                return Source(name, functools.partial(gymnasium.make_vec, spec))
            # The checker costs time at each step; check_env does its job, and more.
            return Source(
                name, functools.partial(gymnasium.make, spec, disable_env_checker=True), spec
            )
    if in_gym:
        return Source(name, functools.partial(_make_legacy, module_name, name))
    if _kind_in_pettingzoo(name):
        return Source(env, functools.partial(_make_in_pettingzoo, module_name, name))
    if has_method(module, name):
        return Source(env, getattr(module, name))
    if module is None and (source := _parallel_env_of(name)):
        return source
    check_not_retired(name)
    raise InputError(f"there is no environment or Atari game {env!r}. {_advice(name)}")


def imports_users_code(name: str) -> bool:
    """Say whether ``resolve`` might import a module for ``name``, which no file may have it do."""
    if ":" in name:
        return True
    is_known = _PETTINGZOO_ID.fullmatch(name) or find_game(name) or _find_spec(name)
    return not is_known and _is_module_name(name)


def _is_module_name(name: str) -> bool:
    return all(part.isidentifier() for part in name.strip().split("."))


def _parallel_env_of(name: str) -> Source | None:
    """Return the source of a module that has ``parallel_env`` or ``env``, as PettingZoo's have."""
    if _PETTINGZOO_ID.fullmatch(name):
        require(name.partition(".")[0], "pettingzoo", name)
    if not (_is_module_name(name) and importlib.util.find_spec(name.partition(".")[0])):
        return None
    package, _, stem = name.rpartition(".")
    if package and (others := _other_versions(package, stem)):
        newest = f"{package}.{others[-1]}"
        raise InputError(f"there is no environment {name!r}. Did you mean {newest!r}?")
    module = _import(name, name)
    if has_method(module, "parallel_env"):
        return Source(name, module.parallel_env)
    if has_method(module, "env"):
        return Source(name, module.env)
    return None


def _kind_in_pettingzoo(name: str) -> str | None:
    """Return ``parallel`` or else ``aec``, if PettingZoo's registry has this id."""
    if name.startswith("mpe/"):
        require("mpe2", "pettingzoo", name)  # It registers its ids.
    if name.startswith("classic/"):
        require("pettingzoo", "pettingzoo", name)
    if "-v" not in name or not importlib.util.find_spec("pettingzoo"):
        return None
    pettingzoo = vars(importlib.import_module("pettingzoo"))  # Older ones have no registry.
    kinds = (kind for kind in ("parallel", "aec") if name in pettingzoo.get(f"{kind}_registry", ()))
    return next(kinds, None)


def _make_in_pettingzoo(module_name: str, name: str, /, **env_kwargs: object) -> object:
    if module_name:  # A new process has yet to register the id.
        importlib.import_module(module_name)
    kind = _kind_in_pettingzoo(name)
    return importlib.import_module("pettingzoo").make(kind, name, **env_kwargs)


def _other_versions(package: str, stem: str) -> list[str]:
    """Return a package's modules such as ``stem_v4``, unless it has ``stem`` itself."""
    folders = vars(_import(package, package)).get("__path__", [])
    modules = sorted(module.name for module in pkgutil.iter_modules(folders))
    versioned = re.compile(re.escape(re.sub(r"_v\d+$", "", stem)) + r"_v\d+")
    return [] if stem in modules else [name for name in modules if versioned.fullmatch(name)]


def _advice(unknown_name: str) -> str:
    known = {each.lower(): each for each in [*gymnasium.registry, *game_names()]}
    close = difflib.get_close_matches(unknown_name.lower(), known, n=1)
    if close:
        return f"Did you mean {known[close[0]]!r}?"
    return (
        "Give a Gymnasium id such as 'CartPole-v1', an Atari game such as 'Pong', a PettingZoo "
        "module such as 'mpe2.simple_spread_v4', or 'module:id' for an environment that a "
        "module registers."
    )


def _import(module_name: str, env: str) -> ModuleType:
    if not all(part.isidentifier() for part in module_name.split(".")):
        raise InputError(f"env must be 'module:id' with a module's dotted name, got {env!r}")
    try:
        return importlib.import_module(module_name)
    except ImportError as error:
        raise MissingPackageError(
            f"the module of {env!r} cannot be imported ({error}); install it, or add its folder "
            "to PYTHONPATH"
        ) from error


def _find_spec(name: str) -> EnvSpec | None:
    try:
        namespace, bare, version = parse_env_id(name)
    except gymnasium.error.Error:
        return None
    if name not in gymnasium.registry and version is None:
        name = f"{name}-v{find_highest_version(namespace, bare)}"
    spec = gymnasium.registry.get(name)
    return None if spec is None else portable(spec)


def _make_legacy(module_name: str, name: str, /, **env_kwargs: object) -> object:
    if module_name:  # A new process has yet to register the id.
        importlib.import_module(module_name)
    restore_numpy_aliases()
    return importlib.import_module("gym").make(name, **env_kwargs)


def wrap(env: EnvLike, wrappers: Sequence[WrapperLike]) -> EnvLike:
    """Return what makes ``env`` inside ``wrappers``, of which the first is the innermost."""
    env = with_fixed_frameskip(env)
    if not wrappers:
        return env
    source = resolve(env)
    if not isinstance(source, Source):
        source = Source(str(env), functools.partial(OneGame, source))
    return dataclasses.replace(source, wrappers=(*source.wrappers, *map(_imported, wrappers)))


def for_one_policy(env: EnvLike) -> EnvLike:
    """Return ``env`` as one policy plays it, which matters only to a game of two equal players."""
    source = resolve(env)
    return dataclasses.replace(source, for_one_policy=True) if isinstance(source, Source) else env


def as_resumed(env: EnvLike) -> EnvLike:
    """Return ``env`` for a stored run, which may have begun with wrappers that are now refused."""
    source = resolve(env)
    return dataclasses.replace(source, is_resumed=True) if isinstance(source, Source) else env


def _imported(wrapper: WrapperLike) -> Callable[[gymnasium.Env], object]:
    found = import_named("wrapper", wrapper, "mine:Shaped") if isinstance(wrapper, str) else wrapper
    if not callable(found):
        raise InputTypeError(
            f"the wrapper {wrapper} must be a class or a function, got {found!r:.80}"
        )
    return found
