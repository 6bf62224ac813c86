"""The pages of `--help`: commands and options under headings, with whole summaries."""

import inspect
from collections import defaultdict
from typing import Any

from typer.core import TyperCommand, TyperGroup

from moetune.cli.script_flags import as_the_scripts_parse

_SECTIONS = {
    "Tune": ("plan", "tune", "revalidate", "sweep"),
    "Use the results": ("lookup", "list", "export", "import"),
    "Look after the store": ("diff", "rollback", "withdraw", "allow", "merge", "backup", "restore"),
    "Run a fleet": ("serve", "worker"),
    "Check and measure": ("doctor", "bench"),
}
_FOR_MAINTAINERS = ("ship-tables", "priors")


class Group(TyperGroup):
    def list_commands(self, ctx: Any) -> list[str]:
        return [name for name in self.commands if name not in _FOR_MAINTAINERS]

    def format_commands(self, ctx: Any, formatter: Any) -> None:
        names = self.list_commands(ctx)
        sections = dict(_SECTIONS) if ctx.parent is None else {}
        placed = {name for section in sections.values() for name in section}
        sections["Commands"] = tuple(name for name in names if name not in placed)
        width = max(map(len, names))
        for title, section in sections.items():
            if rows := [(n.ljust(width), self._summary(n)) for n in section if n in names]:
                with formatter.section(title):
                    formatter.write_dl(rows)

    def _summary(self, name: str) -> str:
        return inspect.cleandoc(self.commands[name].help or "").partition("\n\n")[0]


class Command(TyperCommand):
    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        options = [one for one in self.get_params(ctx) if one.param_type_name == "option"]
        flags = {flag for one in options for flag in (*one.opts, *one.secondary_opts)}
        return super().parse_args(ctx, as_the_scripts_parse(args, flags))

    def collect_usage_pieces(self, ctx: Any) -> list[str]:
        shown = [one for one in self.get_params(ctx) if not getattr(one, "hidden", False)]
        return ["[OPTIONS]", *(piece for one in shown for piece in one.get_usage_pieces(ctx))]

    def format_options(self, ctx: Any, formatter: Any) -> None:
        sections: dict[str, list[tuple[str, str]]] = defaultdict(list, Arguments=[], Options=[])
        for one in self.get_params(ctx):
            if record := one.get_help_record(ctx):
                plain = "Arguments" if one.param_type_name == "argument" else "Options"
                sections[getattr(one, "rich_help_panel", None) or plain].append(record)
        for title, records in sections.items():
            if records:
                with formatter.section(title):
                    formatter.write_dl(records, col_max=24)
