"""The command tree, and the one place where errors become messages and exit codes."""

import inspect
import io
import os
import re
import sys
from collections.abc import Callable, Sequence
from functools import wraps
from importlib import import_module
from pathlib import Path
from typing import Annotated, Any, NoReturn, get_type_hints

import typer

from moetune import __version__
from moetune.cli.help import Command, Group
from moetune.cli.output import note, print_json, running
from moetune.errors import InputError, MoetuneError
from moetune.files.text import DISK_FULL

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
_SHOW_CONFIGS = ("tune", "revalidate", "lookup", "list", "doctor")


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
        cls=Group,
        callback=_root,
        no_args_is_help=True,
        pretty_exceptions_enable=False,
        rich_markup_mode=None,  # usage errors stay on one line, and quote users' text as text
        context_settings={"help_option_names": ["-h", "--help"]},
    )
    for name in COMMAND_MODULES:
        import_module(f"moetune.cli.{name}").register(app)
    _give_shared_behaviour(app)
    return app


def _give_shared_behaviour(app: typer.Typer) -> None:
    for command in app.registered_commands:
        command.cls = Command
        if command.callback and (command.name or command.callback.__name__) in _SHOW_CONFIGS:
            command.callback = _with_full_flag(command.callback)
    for group in app.registered_groups:
        group.cls = Group
        if group.typer_instance:
            _give_shared_behaviour(group.typer_instance)


def _with_full_flag(command: Callable[..., Any]) -> Callable[..., Any]:
    @wraps(command)
    def run(*, whole_configs: bool, **values: Any) -> Any:
        running.whole_configs = whole_configs
        return command(**values)

    flag = Annotated[bool, typer.Option("--full", help="Show every field of each config.")]
    added = inspect.Parameter(
        "whole_configs", inspect.Parameter.KEYWORD_ONLY, default=False, annotation=flag
    )
    parameters = [*inspect.signature(command).parameters.values(), added]
    run.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
    run.__annotations__ = {**get_type_hints(command, include_extras=True), added.name: flag}
    return run


def _expand_home(word: str) -> str:
    """Shells leave the tilde in `--out=~/x` alone, and a folder named ~ is never what is meant."""
    flag, found, rest = word.partition("=~/")
    return f"{flag}={Path.home() / rest}" if found and re.fullmatch(r"--[\w-]+", flag) else word


def main(args: Sequence[str] | None = None) -> None:
    if isinstance(sys.stdout, io.TextIOWrapper):  # a name that the locale lacks is spelled out
        sys.stdout.reconfigure(errors="backslashreplace")
    words = sys.argv[1:] if args is None else args
    running.printed_json = running.whole_configs = False

    def report(message: object, code: int) -> None:
        """A command that fails after its document is out adds no second one."""
        if "--json" in words and not running.printed_json:
            print_json({"error": str(message), "exit_code": code})

    def fail(message: object, code: int) -> NoReturn:
        note(f"moetune: {message}")
        report(message, code)
        sys.exit(code)

    try:
        try:
            build_app()([*map(_expand_home, words)], prog_name="moetune")
        finally:
            sys.stdout.flush()
    except SystemExit as ended:
        if isinstance(ended.code, int) and ended.code:
            # Typer has shown a usage error, and exits while it handles that.
            cause = getattr(ended.__context__, "format_message", lambda: "the command stopped")
            report(cause(), ended.code)
        raise
    except MoetuneError as error:
        fail(error, 2 if isinstance(error, InputError) else 1)
    except KeyboardInterrupt:
        fail("interrupted", 130)
    except UnicodeError as error:
        fail(f"text that this terminal or file cannot hold: {error}", 2)
    except OSError as error:
        if error.filename:
            fail(f"{error.filename}: {error.strerror}", 1 if error.errno in DISK_FULL else 2)
        # Python flushes stdout again as it exits, and would report the same failure.
        os.dup2(os.open(os.devnull, os.O_WRONLY), 1)
        if isinstance(error, BrokenPipeError):
            sys.exit(1)
        fail(error.strerror or error, 1)
