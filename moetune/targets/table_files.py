"""The interface of a target whose kernel reads its configs from files in a format of its own."""

from abc import ABC, abstractmethod
from collections.abc import Iterable
from dataclasses import dataclass
from enum import IntEnum
from pathlib import Path
from typing import Any, Protocol

from moetune.spec import Device, Entry, Key, Shape


class Claim(IntEnum):
    """How sure a target is that a file or a log line is its own. Several may share a format."""

    POSSIBLE = 1
    LIKELY = 2
    CERTAIN = 3


@dataclass(frozen=True, slots=True)
class MissingTable:
    """What a server's warning says of the layer for which it found no table."""

    target: str
    claim: Claim
    device: str
    experts: int
    ffn: int
    dtypes: tuple[str, ...]  # all that share the file, the usual one first


class Export(Protocol):
    """What an export wrote, and what the user must do for the files to be read."""

    def to_dict(self) -> dict[str, Any]: ...

    def lines(self) -> list[str]: ...


class TableFiles(ABC):
    """What `plan`, `import`, `export` and `tune --save-dir` need to know of those files."""

    @abstractmethod
    def file_name(self, device: str, shape: Shape) -> str:
        """The file that the kernel looks for when it runs this layer on this device."""

    @abstractmethod
    def is_table(self, path: Path) -> bool:
        """Whether the file is named like one of these tables."""

    @abstractmethod
    def read(self, path: Path) -> list[Entry]:
        """One table's rows, as imported entries. Raises InputError rather than return none."""

    @abstractmethod
    def export(
        self,
        entries: Iterable[Entry],
        out: Path,
        *,
        devices: Iterable[Device] = (),
        triton: str | None = None,
    ) -> Export:
        """Write this target's rows into the folder `out`, or refuse before writing any.

        `triton` is the server's Triton version; by default, that of the measurements.
        """

    def claim(self, path: Path) -> Claim:
        """For a file that passes `is_table`."""
        return Claim.POSSIBLE

    def read_warning(self, text: str) -> MissingTable | None:
        """The table that a pasted log line asks for, if it names one of these."""
        return None

    def dtypes_called(self, word: str) -> tuple[str, ...]:
        """The weight formats that these files, and their owner's scripts, call by this word."""
        return ()

    def serves(self, key: Key, field: str, value: int | str) -> bool:
        """Whether a layer with this value in this field would read the file of an imported row."""
        return bool(getattr(key, field) == value)
