"""The interface of a target whose kernel reads its configs from files in a format of its own."""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from enum import IntEnum
from pathlib import Path
from typing import Any, Protocol

from moetune.errors import InputError
from moetune.spec import Device, Entry, Key, Shape, device_id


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
    ffn: int  # as the file's name gives it
    width: int  # the layer's F, which is more than that where the name counts packed weights
    # The weight formats that share the file, the usual one first. If none is usual, or moetune
    # has none of them, the owner's word for the file's comes first.
    dtypes: tuple[str, ...]
    file: str  # as the line has it
    file_dtype: str  # under which an import stores that file's rows
    notes: tuple[str, ...] = ()

    @property
    def imported_as(self) -> tuple[int, str]:
        return self.ffn, self.file_dtype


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
        """The weight formats in whose file names this word stands."""
        return ()

    def untunable_file_name(self, device: str, shape: Shape, dtype: str) -> str:
        """As `file_name`, for these sizes in a dtype that is no weight format of moetune's."""
        raise InputError(f"the name of a table for {dtype} is not known")

    def imported_as(self, ffn: int, dtype: str) -> tuple[int, str]:
        """The F and the dtype under which an import stores the file of such a layer."""
        return ffn, dtype

    def same_device(self, first: str, second: str) -> bool:
        """Whether these two GPUs read the same files."""
        return device_id(first) == device_id(second)

    def serves(self, key: Key, field: str, value: int | str) -> bool:
        """Whether a layer with this value in this field would read the file of an imported row."""
        return bool(getattr(key, field) == value)

    def serves_layer(self, key: Key, fields: Mapping[str, int | str]) -> bool:
        """As `serves`, for several fields at once: one may change how a name spells another."""
        return all(self.serves(key, field, value) for field, value in fields.items())

    def why_unread(self, device: Device, shape: Shape) -> str | None:
        """A warning, if a server that is left alone would run another kernel for this layer."""
        return None
