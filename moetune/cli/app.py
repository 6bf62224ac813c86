"""The command tree, and the one place where errors become messages and exit codes."""

import sys
from importlib import import_module

import typer

from moetune.errors import InputError, MoetuneError

app = typer.Typer(
    help="Tune Mixture-of-Experts kernels, store the best configs and serve them.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
)

# In the order of `moetune --help`.
COMMAND_MODULES: list[str] = []


def main() -> None:
    for name in COMMAND_MODULES:
        import_module(f"moetune.cli.{name}").register(app)
    try:
        app(prog_name="moetune")
    except MoetuneError as error:
        print(f"moetune: {error}", file=sys.stderr)
        sys.exit(2 if isinstance(error, InputError) else 1)
