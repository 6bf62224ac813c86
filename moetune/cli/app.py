"""The command tree, and the one place where errors become messages and exit codes."""

import io
import os
import re
import sys
from collections.abc import Sequence
from importlib import import_module
from pathlib import Path
from typing import Annotated, NoReturn

import typer

from moetune import __version__
from moetune.cli.output import note
from moetune.errors import InputError, MoetuneError
from moetune.files.text import DISK_FULL

# In the order of `moetune --help`.
COMMAND_MODULES: list[str] = [
    "plan",
    "tune",
    "revalidate",
    "sweep",
    "lookup",
    "listing",
    "export",
    "importing",
    "upkeep",
    "serve",
    "worker",
    "doctor",
    "bench",
    "ship",
    "priors",
]


def _print_version(asked: bool) -> None:
    if asked:
        print(f"moetune {__version__}")
        raise typer.Exit


def _root(
    version: Annotated[
        bool,
        typer.Option(
            "--version", callback=_print_version, is_eager=True, help="Print the version."
        ),
    ] = False,
) -> None:
    """Tune Mixture-of-Experts kernels, store the best configs and serve them."""


def build_app() -> typer.Typer:
    app = typer.Typer(
        callback=_root,
        no_args_is_help=True,
        add_completion=False,
        pretty_exceptions_enable=False,
        rich_markup_mode=None,  # usage errors stay on one line, and quote users' text as text
        context_settings={"help_option_names": ["-h", "--help"]},
    )
    for name in COMMAND_MODULES:
        import_module(f"moetune.cli.{name}").register(app)
    return app


def _expand_home(word: str) -> str:
    """Shells leave the tilde in `--out=~/x` alone, and a folder named ~ is never what is meant."""
    flag, found, rest = word.partition("=~/")
    return f"{flag}={Path.home() / rest}" if found and re.fullmatch(r"--[\w-]+", flag) else word


def _fail(message: object, code: int) -> NoReturn:
    note(f"moetune: {message}")
    sys.exit(code)


def main(args: Sequence[str] | None = None) -> None:
    if isinstance(sys.stdout, io.TextIOWrapper):  # a name that the locale lacks is spelled out
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        try:
            words = sys.argv[1:] if args is None else args
            build_app()([*map(_expand_home, words)], prog_name="moetune")
        finally:
            sys.stdout.flush()
    except MoetuneError as error:
        _fail(error, 2 if isinstance(error, InputError) else 1)
    except KeyboardInterrupt:
        _fail("interrupted", 130)
    except UnicodeError as error:
        _fail(f"text that this terminal or file cannot hold: {error}", 2)
    except OSError as error:
        if error.filename:
            _fail(f"{error.filename}: {error.strerror}", 1 if error.errno in DISK_FULL else 2)
        # Python flushes stdout again as it exits, and would report the same failure.
        os.dup2(os.open(os.devnull, os.O_WRONLY), 1)
        if isinstance(error, BrokenPipeError):
            sys.exit(1)
        _fail(error.strerror or error, 1)
