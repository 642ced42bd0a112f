"""Parse the command line, and turn mistakes into one short message."""

import argparse
import contextlib
import os
import re
import sys
from collections.abc import Iterator, Sequence
from typing import Any, NoReturn

import parl_algos
from parl_algos._base.checks import suggestion
from parl_algos._base.messages import forgiving_streams, spelled_as_flags
from parl_algos.cli.logs import add_dataset_command
from parl_algos.cli.policies import add_policy_commands
from parl_algos.cli.tools import add_result_commands, add_tool_commands
from parl_algos.cli.train import add_training_commands
from parl_algos.errors import InputError, NonFiniteError, UserError
from parl_algos.run.recipes.registry import algorithms_with, our_name_for

_FULL_DISK = ("No space left", "File too large", "quota exceeded", "not enough space on the disk")


class Parser(argparse.ArgumentParser):
    """Reports a mistake in one line, and takes no abbreviations, which later flags would break."""

    def __init__(self, **options: Any) -> None:
        super().__init__(allow_abbrev=False, **options)
        # Or argparse takes "--entropy-coeff -1e-2" for two flags.
        self._negative_number_matcher = re.compile(r"-\.?\d")
        self.set_defaults(parser=self)

    def refuse_unknown(self, argument: str) -> NoReturn:
        """Report an argument that no flag takes, with the one that was probably meant."""
        flags = [flag for action in self._actions for flag in action.option_strings]
        name = argument.lstrip("-").partition("=")[0].replace("-", "_")
        ours = our_name_for(name, [action.dest for action in self._actions], as_flag=True)
        is_of_algorithm = "--gamma" in flags
        others = algorithms_with(name) if is_of_algorithm else ""
        self.error(f"unknown argument {argument!r}.{ours or others or suggestion(argument, flags)}")

    def error(self, message: str) -> NoReturn:
        raise InputError(
            f"{message.rstrip('.')}{'' if message.endswith('?') else '.'} See: {self.prog} --help"
        )


def build_parser(argv: Sequence[str] = ()) -> Parser:
    """Return the parser of every command, and of any ``train module:Recipe`` in ``argv``."""
    parser = Parser(prog="parl-algos", description="Reinforcement learning for PaddlePaddle.")
    parser.add_argument("--version", action="version", version=parl_algos.__version__)
    commands = parser.add_subparsers(required=True, metavar="COMMAND")
    algo = argv[1] if len(argv) > 1 and argv[0] in ("train", "tune") else ""
    if algo.startswith("--") and algo != "--help":  # Argparse would blame the flag's value.
        raise InputError(
            f"ALGO and ENV must come before the flags, also with --resume; got {algo!r} first. "
            f"See: parl-algos {argv[0]} --help"
        )
    add_training_commands(commands, algo if ":" in algo else None)
    add_dataset_command(commands)
    add_policy_commands(commands)
    add_result_commands(commands)
    add_tool_commands(commands)
    return parser


def main(argv: Sequence[str] | None = None) -> int:
    """Run the command line, and return its exit code.

    That is 0, or 2 after a user's mistake, 1 after a NaN or a full disk, and 130 after Ctrl-C.
    """
    try:
        with exit_on_error(), spelled_as_flags():
            if os.getcwd() not in sys.path:  # For module:name, as under `python -m`.
                sys.path.append(os.getcwd())
            argv = sys.argv[1:] if argv is None else argv
            arguments, unknown = build_parser(argv).parse_known_args(argv)
            options = vars(arguments)
            parser, command = options.pop("parser"), options.pop("command")
            if unknown:
                parser.refuse_unknown(unknown[0])
            script = command(**options)
    except SystemExit as stop:
        if not isinstance(stop.code, int):
            raise
        return stop.code
    if script:  # A user's program keeps its own tracebacks.
        script()
    return 0


@contextlib.contextmanager
def exit_on_error() -> Iterator[None]:
    """End a script as the command line does: one short message, an exit code, no traceback."""
    try:
        yield
    except KeyboardInterrupt:
        raise SystemExit(130) from None
    except (UserError, NonFiniteError, OSError) as error:
        if isinstance(error, OSError) and not _is_expected(error):
            raise
        hint = " Checkpoints are whole; make room, then --resume." if _is_full(error) else ""
        with forgiving_streams():
            print(f"error: {error}{hint and '.'}{hint}", file=sys.stderr)
        raise SystemExit(2 if isinstance(error, UserError) else 1) from None


def _is_full(error: Exception) -> bool:
    return any(text in str(error) for text in _FULL_DISK)


def _is_expected(error: OSError) -> bool:
    """Say whether it is about a file, or the death of a seed's process."""
    return _is_full(error) or error.filename is not None or isinstance(error, ChildProcessError)
