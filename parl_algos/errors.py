"""The exceptions that this package raises on purpose."""

__all__ = [
    "DamagedFileError",
    "FileInUseError",
    "InputError",
    "InputTypeError",
    "MissingPackageError",
    "NonFiniteError",
    "UserError",
]


class UserError(Exception):
    """A mistake that the caller can mend. The command line prints it and exits with 2."""


class InputError(UserError, ValueError):
    """An argument, setting or file has a value that cannot be used."""


class InputTypeError(UserError, TypeError):
    """An argument has the wrong type or structure, or lacks a method."""


class DamagedFileError(InputError):
    """A file is cut off, altered, or not of the format that was asked for."""


class FileInUseError(UserError, PermissionError):
    """Another program has a file open, so Windows lets no one replace it. It is unchanged."""


class MissingPackageError(UserError, ImportError):
    """A package is absent or unusable. The message gives the command that mends it."""


class NonFiniteError(FloatingPointError):
    """An observation, reward, action or loss became NaN or infinite during training."""
