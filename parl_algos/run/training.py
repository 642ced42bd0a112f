"""The one door to training."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any, overload

from parl_algos._base.files import StrPath
from parl_algos._base.messages import forgiving_streams, option
from parl_algos.agents import PolicyAgent
from parl_algos.env.source import EnvLike, WrapperLike
from parl_algos.errors import InputError
from parl_algos.run.build import ModelLike
from parl_algos.run.experiments.seeds import Seeds, read_seeds, train_seeds
from parl_algos.run.loading import load
from parl_algos.run.loop import CallbackLike, as_callbacks
from parl_algos.run.one_run import Resume, check_resume, train_one
from parl_algos.run.own_task import remember_task
from parl_algos.run.recipes.base import Recipe
from parl_algos.run.request import Request
from parl_algos.run.store.folder import RunFolder


@overload
def train(
    algo: str | type[Recipe], env: EnvLike | None = None, *, seeds: Seeds, **arguments: object
) -> list[PolicyAgent]: ...


@overload
def train(
    algo: str | type[Recipe], env: EnvLike | None = None, *, seeds: None = None, **arguments: object
) -> PolicyAgent: ...


def train(  # type: ignore[misc]  # The overloads leave the checks of the arguments to this.
    algo: str | type[Recipe],
    env: EnvLike | None = None,
    *,
    model: ModelLike | None = None,
    env_kwargs: Mapping[str, Any] | None = None,
    wrappers: Sequence[WrapperLike] | None = None,
    eval_env: EnvLike | None = None,
    callbacks: Iterable[CallbackLike] = (),
    init_from: StrPath | PolicyAgent | None = None,
    run_dir: StrPath | None = None,
    resume: Resume = False,
    same_task: bool = False,
    seeds: Seeds | None = None,
    jobs: int | None = None,
    config: StrPath | None = None,
    progress: bool = True,
    **settings: object,
) -> PolicyAgent | list[PolicyAgent]:
    """Train an agent, keep the run in a folder, and return the agent.

    Ctrl-C and SIGTERM save a checkpoint, and then raise ``KeyboardInterrupt`` or ``SystemExit``.
    The run has gradients and float32, whichever modes Paddle is in around it.

    Args:
        algo: ``ppo``, ``a2c``, ``impala``, ``reinforce``, ``dqn``, ``qrdqn``, ``ddpg``, ``td3``,
            ``td7``, ``sac``, ``tqc``, ``crossq`` or ``oac``; on a data set also ``bc``, ``iql`` or
            ``cql``; for teams ``mappo``, ``maddpg`` or ``qmix``; or a
            :class:`~parl_algos.run.Recipe` of your own, as its class, its ``"module:Recipe"`` or
            its registered name.
        env: An id, a factory, an environment or a batched simulator, as
            :func:`~parl_algos.env.make_env` takes it. An object is evaluated only on ``eval_env``.
            A run on a ``dataset`` needs none: its spaces then come from the data.
        model: In place of the built-in network: a Paddle layer, or a class or function (or its
            ``"module:name"``) that takes ``(observation_space, action_space)`` or nothing. Only
            the second kind gets its first weights from the run's seed.
        env_kwargs: For the environment's constructor: numbers, strings, lists, tuples and dicts.
        wrappers: Classes or functions that take an environment, or their ``"module:name"``. Each
            copy is put into them in this order, in evaluation too.
        eval_env: Evaluate on this instead. It gets those of ``env_kwargs`` that it takes.
        callbacks: :class:`~parl_algos.run.Callback` objects, or functions that get the
            :class:`~parl_algos.run.Run` after each update.
        init_from: Start from these weights and observation statistics, in a network of their
            shape: a run's latest, its ``checkpoints/best.safetensors``, a policy file's, or those
            of an agent, which is left as it is.
        run_dir: The run's folder; by default a fresh one under ``runs/``.
        resume: Go on with the run in ``run_dir``. Only ``steps``, ``device``, ``threads``,
            ``cluster``, the two intervals, ``stop_at_return``, ``log_info``, ``maximize`` and
            ``minimize`` may change. ``"auto"`` starts a run if the folder holds none.
        same_task: Resume although the environment, its arguments, the wrappers, the model or the
            schedule seem to be others, as after a rename or with a new password.
        seeds: Train each of these in a process of its own, into ``run_dir/seed-N``. Each process
            gets a copy of the callbacks. One that fails does not stop the others; its error is
            raised at the end. ``resume`` finishes them all.
        jobs: How many of the seeds train side by side; by default one for each core, of this
            machine or of the ``cluster``, and on a GPU no more than fit into its memory.
        config: A JSON file of settings, such as a run's ``config.json``. ``settings`` override it.
        progress: Whether to report progress, evaluations and a summary on standard error.
        **settings: The command line's flags, such as ``steps``, ``seed`` and ``num_envs``.
            ``dataset`` and ``demos`` also take what :func:`~parl_algos.data.read_table` returns,
            and ``action_space`` a Gymnasium space.
            ``encoder`` is a class or function of the observation space, or its ``"module:name"``.

    Returns:
        A :class:`~parl_algos.agents.PolicyAgent`; its ``run_dir`` is the folder. With
        ``seeds``, a list of them.

    Raises:
        UserError: An argument, a setting or the folder cannot be used. Nothing has been written.
        NonFiniteError: Something became NaN. The last good checkpoint stays.
        OSError: The disk is full. The last whole checkpoint stays.
    """
    request = Request.of(
        algo, env, env_kwargs, wrappers, eval_env, model, settings, init_from, same_task
    )
    hooks = as_callbacks(callbacks)
    if config is not None:
        request = request.over_config_file(config)
    check_resume(resume, run_dir)
    folder = None if run_dir is None else RunFolder(run_dir)
    if seeds is None and resume and folder is not None and not folder.config.is_file():
        seeds = folder.seeds() or None
    if seeds is None:
        if jobs is not None:
            raise InputError(
                f"jobs is how many seeds train side by side; add {option('seeds', [0, 1, 2])}"
            )
        with request.code.running():
            return train_one(request, folder, resume, hooks, progress)

    if "seed" in settings:
        raise InputError("give seed for one run or seeds for several, not both")
    with forgiving_streams(), request.code.running():
        numbers = read_seeds(seeds)
        folders = train_seeds(request, numbers, jobs, folder, resume, hooks, progress)
    device = request.settings.get("device", "auto")
    encoder = request.settings.get("encoder")
    agents = [
        load(each, model, device=device, algo=request.algo, encoder=encoder) for each in folders
    ]
    for agent in agents:
        remember_task(agent, request, request.env_kwargs)
    return agents
