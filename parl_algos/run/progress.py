"""What a run prints: its progress, each evaluation, and at the end a summary."""

import collections
import contextlib
import datetime
import statistics
import sys
import time

from tqdm import tqdm

from parl_algos._base.messages import command_line, option
from parl_algos.collect.episodes import Episodes
from parl_algos.run.loop import BuiltInCallback, Run
from parl_algos.run.recipes.replay import ReplayRecipe
from parl_algos.run.store.code_names import NO_ENV, as_argument, name_code
from parl_algos.run.store.config import Config
from parl_algos.run.store.tables import HELD_OUT_ERROR, describe_scores
from parl_algos.run.store.writer import RunWriter
from parl_algos.run.task import PLANT

_SECONDS_BETWEEN_LINES = 10


class Progress(BuiltInCallback):
    """Shows a bar on a terminal, and plain lines anywhere else, on standard error.

    A run with a ``name`` shares that stream with others: it has no bar, and signs its lines.
    """

    def __init__(
        self, config: Config, writer: RunWriter, stack: contextlib.ExitStack, name: str
    ) -> None:
        self._config, self._writer, self._stack, self._name = config, writer, stack, name
        self._returns: collections.deque[float] = collections.deque(maxlen=100)
        self._bar: tqdm | None = None

    def on_start(self, run: Run) -> None:
        verb = f"Resuming at step {run.step:,}" if run.step else "Training"
        self.say(f"{verb} in {run.run_dir}")
        self._last_line = run.step, time.monotonic()
        self._is_new = run.step == 0
        if sys.stderr.isatty() and not self._name:
            options = {"dynamic_ncols": True, "smoothing": 0.05, "mininterval": 0.5}
            bar = tqdm(total=run.settings.steps, initial=run.step, unit="step", **options)
            self._bar = self._stack.enter_context(bar)

    def on_update(self, run: Run) -> None:
        self._returns.extend(Episodes.of(run.episodes).column("episode_return"))
        if self._bar is not None:
            if run.episodes or HELD_OUT_ERROR in run.losses:
                self._bar.set_postfix_str(", ".join(self._recent_scores(run)), refresh=False)
            self._bar.update(min(run.step, run.settings.steps) - self._bar.n)
        elif time.monotonic() - self._last_line[1] >= _SECONDS_BETWEEN_LINES:
            self._say_progress(run)

    def on_evaluation(self, run: Run) -> None:
        line = f"Evaluation at step {run.step:,}: {describe_scores(run.evaluation or {})}"
        best = self._writer.best
        if best is not None and best["step"] == run.step:
            line += "; the best so far"
        elif score := self._best_score():
            line += f"; the best is {score}"
        self.say(line)

    def on_end(self, run: Run) -> None:
        if self._bar is not None:
            self._bar.close()
        elif run.step > self._last_line[0]:
            self._say_progress(run)
        rest = f"; {option('resume', True)} goes on from there"
        if run.has_reached_target():
            rest = f"; it has reached the return of {run.settings.stop_at_return:g}"
        elif run.step >= run.settings.steps:
            rest = ""
        self.say(f"Saved step {run.step:,} in {run.run_dir}{rest}")
        if run._error is not None:
            return
        if self._is_new and run.step >= run.settings.steps and not run.losses:
            self.say(_no_update(run))
        if self._name:
            return
        summary = f"Trained for {datetime.timedelta(seconds=round(run.seconds))}."
        if run.evaluation is not None:
            summary += f" Last evaluation: {describe_scores(run.evaluation)}."
        if score := self._best_score():
            summary += f" Best: {score}."
        self.say("\n  ".join([f"{summary} Next:", *self._next_commands(run)]))

    def _best_score(self) -> str:
        """Return what the best policy scored by the run's objective, or nothing."""
        column = self._config.recipe.objective.column
        best = self._writer.best
        if best is None or column not in best["scores"]:
            return ""
        score = best["scores"][column]
        return f"{score:.2f}" if column == "mean_return" else f"{column} {score:.4g}"

    def say(self, line: str) -> None:
        """Print one line, above any bar."""
        signed = f"{self._name}: {line}" if self._name else line
        tqdm.write(
            f"{signed}\n", file=sys.stderr, end=""
        )  # In one write, which others cannot split.

    def _recent_scores(self, run: Run) -> list[str]:
        if HELD_OUT_ERROR in run.losses:
            return [f"held-out error {run.losses[HELD_OUT_ERROR]:.1%}"]
        return [f"return {statistics.fmean(self._returns):.1f}"] if self._returns else []

    def _say_progress(self, run: Run) -> None:
        (step, then), now = self._last_line, time.monotonic()
        parts = [
            f"{run.step:,}/{run.settings.steps:,} steps",
            f"{(run.step - step) / max(now - then, 1e-9):,.0f} a second",
        ]
        self.say(", ".join([*parts, *self._recent_scores(run)]))
        self._last_line = run.step, now

    def _next_commands(self, run: Run) -> list[str]:
        config, folder = self._config, str(run.run_dir)
        folder = f"./{folder}" if folder.startswith("-") else folder
        policy = [] if self._writer.best is None else ["--checkpoint", "best"]
        policy += ["--algo", as_argument(f"<code {config.algo}>")] if ":" in config.algo else []
        policy += ["--model", config.model] if config.model else []
        policy += ["--encoder", name_code(config.recipe.encoder)] if config.recipe.encoder else []
        is_named = config.eval_env or config.needs_env_named
        env = ["--env", config.eval_env or config.env] if is_named else []
        env += [word for wrapper in config.wrappers for word in ("--wrapper", wrapper)]
        commands = [
            ["eval", folder, *policy, *env],
            ["plot", folder],
            ["export", folder, "policy.safetensors", *policy],
        ]
        if config.env == PLANT and not config.eval_env:
            del commands[0]
        if config.env == NO_ENV:
            commands[0] = ["estimate", folder, "DATASET", *policy]
        return [command_line(["parl-algos", *map(as_argument, words)]) for words in commands]


def _no_update(run: Run) -> str:
    warmup_steps = run.settings.warmup_steps if isinstance(run.settings, ReplayRecipe) else 0
    if warmup_steps >= run.step:
        return f"Nothing was learned: updates begin after {option('warmup_steps', warmup_steps)}."
    return (
        f"No update has reported a loss, so the policy may be untrained. Raise {option('steps')}."
    )
