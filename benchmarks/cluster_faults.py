"""Train on a Ray head and two workers, kill a worker on the way, and trace where Ray connects.

    python -m benchmarks.cluster_faults [train] [seeds] [trace]

Each node has a network namespace of its own; a bridge joins them, and none has a route out. It
needs Linux, ``ip``, ``unshare``, ``nsenter`` and ``strace``, and exits with 1 if a check fails.
"""

import argparse
import collections
import contextlib
import csv
import functools
import itertools
import json
import logging.handlers
import os
import re
import secrets
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import psutil

from benchmarks.cluster import isolation, why_not_ray
from parl_algos.run.store.folder import RunFolder

HEAD, *WORKERS = "10.77.0.1", "10.77.0.2", "10.77.0.3"
ADDRESS = f"{HEAD}:6379"
# The algorithm, its task, the score to reach, and the steps before the kill and between scores.
TRAININGS = [("a2c", "cartpole", 475, 5000), ("td3", "pendulum", -200, 2000)]
# More copies make fewer round trips.
SETTINGS = {"a2c": {"num_envs": 32, "rollout_steps": 16, "lr": 2e-3, "normalize_advantages": True}}
SHORT = [("td3", "pendulum", -1e9, 400)]
# The workers can import this only because the learner sends it along.
TASKS = """\
import gymnasium
cartpole = lambda: gymnasium.make("CartPole-v1")
pendulum = lambda: gymnasium.make("Pendulum-v1")
"""
CHECKS = ("train", "seeds", "trace")
_SELF = [sys.executable, "-m", "benchmarks.cluster_faults"]


def _run(line: str) -> None:
    subprocess.run(line.split(), check=True)


def _kill(process: subprocess.Popen) -> None:
    """End a process and all that it started, as a power cut would."""
    if process.poll() is None:
        for each in [*psutil.Process(process.pid).children(recursive=True), process]:
            with contextlib.suppress(psutil.NoSuchProcess):
                each.kill()
        process.wait()


@contextlib.contextmanager
def _machine(ip: str) -> Iterator[list[str]]:
    """Make a namespace on the bridge, and give the words that run a command in it."""
    # Another host name keeps its actors from looking in the learner's folders.
    hold = ["unshare", "-n", "-u", "sh", "-c", "hostname localhost && echo && exec cat"]
    with subprocess.Popen(hold, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as holder:
        holder.stdout.readline()
        enter, link = f"nsenter -t {holder.pid} -n -u", f"to{ip[-1]}"
        _run(f"ip link add name {link} type veth peer name in{link}")
        _run(f"ip link set in{link} netns {holder.pid}")
        _run(f"ip link set {link} master hub up")
        _run(f"{enter} ip addr add {ip}/24 dev in{link}")
        for device in ("lo", f"in{link}"):
            _run(f"{enter} ip link set {device} up")
        yield enter.split()


def _start_node(enter: list[str], ip: str, flags: str, stack: Any) -> subprocess.Popen:
    command = [*enter, sys.executable, "-um", "parl_algos.cluster", "--node-ip-address", ip]
    log = Path(f"node-{ip}.log")
    node = subprocess.Popen(
        [*command, "--block", *flags.split()],
        cwd="/",
        stdout=stack.enter_context(log.open("w")),
        stderr=subprocess.STDOUT,
    )
    stack.callback(_kill, node)
    while "Ray runtime started" not in log.read_text():
        if node.poll() is not None:
            raise SystemExit(f"the node at {ip} did not start:\n{log.read_text()}")
        time.sleep(0.2)
    return node


def _train(algo: str, task: str, goal: float, every: int, victim: subprocess.Popen) -> bool:
    from parl_algos import evaluate, train

    env, scores, pauses, marks = f"own_tasks:{task}", [], [], []
    deaths = logging.handlers.BufferingHandler(100)
    logging.getLogger("parl_algos.collect").addHandler(deaths)

    def watch(run: Any) -> None:
        pauses.append(run.seconds)
        if run.passed_multiple_of(every):
            marks.append(run.step)
            if victim.poll() is None:
                _kill(victim)
                return
            scores.append(evaluate(run.agent, env, episodes=20, seed=1)["mean_return"])
            print(f"  {algo} at step {run.step:,}: {scores[-1]:.1f}", flush=True)
            if scores[-1] >= goal:
                run.stop()

    options = {"run_dir": algo, "eval_every": 0, "progress": False, "callbacks": [watch]}
    agent = train(algo, env, cluster=ADDRESS, collectors=2, **options, **SETTINGS.get(algo, {}))
    with open(agent.run_dir / "metrics.csv", newline="") as file:
        steps = [int(row["step"]) for row in csv.DictReader(file)]
    pause = max(later - earlier for earlier, later in itertools.pairwise(pauses))
    print(
        f"{algo} on {task}: {scores[-1]:.1f} over 20 episodes, after {marks[-1]:,} "
        f"steps and {pauses[-1]:.0f} s. A worker was killed at step {marks[0]:,}; collectors lost: "
        f"{len(deaths.buffer)}; the longest pause: {pause:.0f} s.",
        flush=True,
    )
    for record in deaths.buffer:
        print(f"  {record.getMessage()}")
    return scores[-1] >= goal and bool(deaths.buffer) and steps == sorted(set(steps))


def _seeds_and_trials(victim: subprocess.Popen) -> bool:
    """Check that seeds which lose a node end as if they had not, and that a study runs there."""
    from parl_algos import train, tune

    env = "own_tasks:cartpole"
    settings = {"steps": 60_000, "checkpoint_every": 2000, "eval_every": 0, "progress": False}
    losses = logging.handlers.BufferingHandler(100)
    logging.getLogger("parl_algos.run.experiments.jobs").addHandler(losses)

    def kill_once_both_have_saved() -> None:
        while not all(max(RunFolder(f"seeds/seed-{i}").numbered(), default=0) for i in (0, 1)):
            time.sleep(0.05)
        _kill(victim)

    threading.Thread(target=kill_once_both_have_saved, daemon=True).start()
    agents = train("a2c", env, seeds=[0, 1], cluster=ADDRESS, run_dir="seeds", **settings)
    are_unbroken = []
    for seed, agent in enumerate(agents):
        alone = train("a2c", env, seed=seed, run_dir=f"alone-{seed}", **settings).get_weights()
        are_unbroken.append(all((agent.get_weights()[k] == v).all() for k, v in alone.items()))
    print(*(record.getMessage() for record in losses.buffer), sep="\n")
    print(f"Seeds that ended with the weights of a run on one machine: {are_unbroken}")
    restarts = [record.args[1] for record in losses.buffer]

    study = {"trials": 2, "fresh_seeds": 0, "steps": 400, "study_dir": "study", "progress": False}
    best = tune("a2c", env, cluster=ADDRESS, **study)["config"].read_text()
    print(f"A study of two trials found: {json.loads(best)}", flush=True)
    return all(are_unbroken) and min(restarts, default=0) > 0 and "cluster" not in best


def _on_the_head(checks: list[Callable[[subprocess.Popen], bool]]) -> bool:
    """Build the cluster from inside the head's namespace. Each check gets a worker to kill."""
    os.environ.update(RAY_AUTH_TOKEN=secrets.token_hex(32), OMP_NUM_THREADS="1")
    with contextlib.ExitStack() as stack:
        folder = stack.enter_context(tempfile.TemporaryDirectory(dir="/tmp"))
        os.chdir(folder)
        sys.path.append(folder)
        Path("own_tasks.py").write_text(TASKS)
        _run("ip link add name hub type bridge")
        _run(f"ip addr add {HEAD}/24 dev hub")
        _run("ip link set hub up")
        first, second = (stack.enter_context(_machine(ip)) for ip in WORKERS)
        _start_node([], HEAD, f"--head --num-cpus 0 --temp-dir {folder}/ray", stack)
        join = f"--address {ADDRESS} --num-cpus 1"
        _start_node(first, WORKERS[0], join, stack)
        held = [check(_start_node(second, WORKERS[1], join, stack)) for check in checks]
    return all(held)


def _trace() -> bool:
    with tempfile.NamedTemporaryFile("r") as log:
        calls = "trace=connect,sendto,sendmsg,sendmmsg"
        strace = ["strace", "-fqq", "--seccomp-bpf", "-s0", "-e", calls, "-o", log.name]
        done = subprocess.run([*isolation()[0], *strace, *_SELF, "--here", "short"])
        found = re.findall(r'(?:inet_addr\(|AF_INET6, )"(?:::ffff:)?([^"]+)"', log.read())
    others = set(found) - {HEAD, *WORKERS, "127.0.0.1", "::1"}
    print(f"Calls that name an address, from all three nodes: {dict(collections.Counter(found))}")
    print(f"Addresses outside the cluster: {sorted(others) or 'none'}")
    return done.returncode == 0 and {HEAD, *WORKERS} <= set(found) and not others


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    here = {
        "train": [functools.partial(_train, *each) for each in TRAININGS],
        "short": [functools.partial(_train, *each) for each in SHORT],
        "seeds": [_seeds_and_trials],
    }
    parser.add_argument("checks", nargs="*", help="train, seeds, trace or, by default, all")
    parser.add_argument("--here", choices=here, help=argparse.SUPPRESS)
    args = parser.parse_args()
    if args.here:
        sys.exit(not _on_the_head(here[args.here]))
    if set(args.checks) - set(CHECKS):
        parser.error(f"the checks are {', '.join(CHECKS)}, got {args.checks}")
    if why_not_ray():
        sys.exit(f"Nothing was checked: {why_not_ray()}.")
    passed = True
    for check in args.checks or CHECKS:
        if check == "trace":
            passed &= _trace()
        else:
            passed &= subprocess.run([*isolation()[0], *_SELF, "--here", check]).returncode == 0
    sys.exit(not passed)
