"""Finds the target to which a table file, a log line or a word for a dtype belongs."""

from contextlib import suppress
from pathlib import Path

from moetune.errors import InputError
from moetune.spec import check_choice
from moetune.targets import get_target, load_target, target_names
from moetune.targets.table_files import MissingTable, TableFiles

MAX_WARNING_LENGTH = 2**16


def table_owners() -> dict[str, TableFiles]:
    """The table files of every target that has some, by the target's name."""
    found = {}
    for name in target_names():
        # Another package's broken target fails the commands that name it, and no others.
        with suppress(InputError):
            if (files := get_target(name).table_files) is not None:
                found[name] = files
    return found


def load_table_files(text: str, option: str = "target") -> TableFiles:
    """Those of the target that the user named, as `load_target` takes it, in this option."""
    name = load_target(text).name if ":" in text else text
    owners = table_owners()
    check_choice(option, name, owners)
    return owners[name]


def is_target_table(path: Path) -> bool:
    return any(files.is_table(path) for files in table_owners().values())


def owner_of(path: Path) -> TableFiles:
    """For a file that passes `is_target_table`.

    The strongest claim wins. In a tie it is the target that the nearest folder is named after, or
    else the one that is listed first.
    """
    folders = [folder.name.lower() for folder in path.absolute().parents]
    owners = {name: files for name, files in table_owners().items() if files.is_table(path)}

    def rank(name: str) -> tuple[int, int]:
        distance = folders.index(name) if name in folders else len(folders)
        return owners[name].claim(path), -distance

    return owners[max(owners, key=rank)]


def parse_warning(text: str, target: str | None = None) -> MissingTable:
    """The table that a pasted warning asks for. Where the line leaves it open, it is `target`'s."""
    if len(text) > MAX_WARNING_LENGTH:
        raise InputError(f"a warning line is at most {MAX_WARNING_LENGTH:,} characters long")
    readings = [found for files in table_owners().values() if (found := files.read_warning(text))]
    if not readings:
        raise InputError(
            f'{text[:80]!r} is not an engine\'s "Using default MoE config" warning: paste the'
            " whole line, in quotes, with its E=...,N=...,device_name=....json"
        )
    return max(readings, key=lambda found: (found.claim, found.target == target))


def dtypes_called(word: str) -> list[str]:
    """The weight formats in whose file names some target writes this word."""
    return [name for files in table_owners().values() for name in files.dtypes_called(word)]
