"""Types and specs of the data that flows between the layers. NumPy only."""

from parl_algos.data.convert import DataContext, as_experience
from parl_algos.data.dataset import load_dataset, save_dataset, spec_from_dataset
from parl_algos.data.experience import (
    Experience,
    PolicyStep,
    StepType,
    TimeStep,
    Trajectory,
    Transition,
    time_step_spec,
)
from parl_algos.data.specs import ArraySpec, BoundedArraySpec, sample_spec, spec_from_space
from parl_algos.data.table import read_table

__all__ = [
    "ArraySpec",
    "BoundedArraySpec",
    "DataContext",
    "Experience",
    "PolicyStep",
    "StepType",
    "TimeStep",
    "Trajectory",
    "Transition",
    "as_experience",
    "load_dataset",
    "read_table",
    "sample_spec",
    "save_dataset",
    "spec_from_dataset",
    "spec_from_space",
    "time_step_spec",
]
