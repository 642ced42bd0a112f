"""Types and specs of the data that flows between the layers. NumPy only."""

from parl_algos.data.experience import Experience

__all__ = ["Experience"]
