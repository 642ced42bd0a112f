"""The number by which policies, trials and runs are ranked."""

from typing import NamedTuple

from parl_algos._base.checks import suggestion
from parl_algos._base.spelling import option
from parl_algos.errors import InputError

_FIXED_COLUMNS = ("mean_return", "std_return", "success_rate", "step", "seconds")
_OTHER_NAMES = {
    "return": "mean_return",
    "reward": "mean_return",
    "mean_reward": "mean_return",
    "episode_return": "mean_return",
    "is_success": "success_rate",
    "success": "success_rate",
}


class Objective(NamedTuple):
    """A column of ``evaluations.csv``, and whether more of it is better."""

    column: str = "mean_return"
    maximize: bool = True

    @classmethod
    def of(cls, maximize: str | None, minimize: str | None) -> "Objective":
        """Read the two keywords, of which at most one may be given.

        Raises:
            InputError: Both are given, or the key can be no column of ``evaluations.csv``.
        """
        if maximize is not None and minimize is not None:
            raise InputError(
                f"give {option('maximize', maximize)} or {option('minimize', minimize)}, not both"
            )
        if minimize is not None:
            return cls(_check_column("minimize", minimize), maximize=False)
        return cls() if maximize is None else cls(_check_column("maximize", maximize))

    def as_option(self) -> str:
        """Return it as the user gave it, for a message."""
        return option("maximize" if self.maximize else "minimize", self.column)

    def merit(self, value: float) -> float:
        """Return a value of the column with the sign that makes higher better."""
        return value if self.maximize else -value


def _check_column(keyword: str, column: object) -> str:
    hint = ""
    if isinstance(column, str):
        group, _, key = column.partition("/")
        if column in _FIXED_COLUMNS or (group in ("info", "return") and key):
            return column
        bare = column.removeprefix("eval/")  # TensorBoard's tags start so.
        hint = suggestion(_OTHER_NAMES.get(bare, bare), _FIXED_COLUMNS)
        if not hint and bare.rstrip("/") not in ("", "info", "return"):
            meant = bare if bare.startswith(("info/", "return/")) else f"info/{bare}"
            hint = f" Did you mean {meant!r}?"
    raise InputError(
        f"{option(keyword)} must be a column of evaluations.csv: mean_return, std_return, "
        f"success_rate, info/KEY for a key of an episode's last info, or return/AGENT; got "
        f"{column!r}.{hint}"
    )
