"""The number by which policies, trials and runs are ranked."""

from typing import NamedTuple

from parl_algos._base.spelling import option
from parl_algos.errors import InputError


class Objective(NamedTuple):
    """A column of ``evaluations.csv``, and whether more of it is better."""

    column: str = "mean_return"
    maximize: bool = True

    @classmethod
    def of(cls, maximize: str | None, minimize: str | None) -> "Objective":
        """Read the two keywords, of which at most one may be given."""
        if maximize is not None and minimize is not None:
            raise InputError(
                f"give {option('maximize', maximize)} or {option('minimize', minimize)}, not both"
            )
        if minimize is not None:
            return cls(minimize, maximize=False)
        return cls() if maximize is None else cls(maximize)

    def merit(self, value: float) -> float:
        """Return a value of the column with the sign that makes higher better."""
        return value if self.maximize else -value
