"""What the engines' table files have in common. Each engine's subclass holds the rest."""

import time
from abc import abstractmethod
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from urllib.parse import unquote

from moetune.errors import InputError
from moetune.spec import EXPERTS, FP8_BLOCK, MAX_WIDTH, Device, Entry, Key, Shape, device_id
from moetune.spec.devices import find_device
from moetune.targets.engine.export import export_tables
from moetune.targets.engine.export_report import EngineExport, ExportedFile, unread_table
from moetune.targets.engine.formats import group_size
from moetune.targets.engine.table import DOWN_OP, EngineTable, check_table_name, read_rows
from moetune.targets.engine.table_name import (
    DTYPE_WORDS,
    KEY_WORDS,
    TableName,
    block_fp8_word,
    engine_word,
    formats_called,
)
from moetune.targets.engine.target import EngineTarget
from moetune.targets.engine.tuned_table import Rows, TunedLayer
from moetune.targets.engine.warning_line import has_spaced_block, table_named_in, unwrapped
from moetune.targets.table_files import Claim, MissingTable, TableFiles

UNKNOWN_KERNEL = "another kernel (on a GPU that moetune does not know)"
# Between them, these values of H give every block into which an engine may split a layer's scales.
_HIDDEN_SIZES = (128, 64, 32)


class EngineTableFiles(TableFiles):
    variable: str  # names a folder of tables
    backend_flag: str  # selects the Triton kernel, the only one that reads them
    success_log: str  # what the engine logs when it has read a table
    block_separator: str  # between the two sides of `block_shape` in a name
    takes_version_tag: bool  # whether its loader accepts a `triton_version` key

    def __init__(self, target: EngineTarget) -> None:
        self.target = target

    # Names

    @abstractmethod
    def spell_device(self, name: str) -> str:
        """The device, given by its full name, as the engine writes it in a file name."""

    def table_name(self, device: str, shape: Shape) -> TableName:
        self.target.check_shape(shape)
        layer = shape.experts, shape.ffn, self._device_word(device)
        if shape.dtype in DTYPE_WORDS:
            block = self.target.sharding.scale_block(shape)
            return TableName(*layer, DTYPE_WORDS[shape.dtype], block)
        name = self.name_for_word(*layer, KEY_WORDS[shape.dtype])
        assert name is not None
        return name

    def spell(self, name: TableName) -> str:
        return name.format(self.block_separator)

    def file_name(self, device: str, shape: Shape) -> str:
        return self.spell(self.table_name(device, shape))

    def dtypes_called(self, word: str) -> tuple[str, ...]:
        own = [dtype for dtype, its_word in DTYPE_WORDS.items() if its_word == word]
        return *own, *formats_called(word)

    @abstractmethod
    def name_for_word(self, experts: int, ffn: int, device: str, dtype: str) -> TableName | None:
        """For a word such as those of KEY_WORDS; None if the Triton kernel never runs it."""

    def untunable_file_name(self, device: str, shape: Shape, dtype: str) -> str:
        name = self.name_for_word(shape.experts, shape.ffn, self._device_word(device), dtype)
        if name is None:
            raise InputError(f"{self.target.title} reads no table for {dtype}")
        return self.spell(name)

    def imported_as(self, ffn: int, dtype: str) -> tuple[int, str]:
        name = self.name_for_word(1, ffn, "", engine_word(dtype))
        return (name.ffn, name.key_dtype) if name else (ffn, dtype)

    def layer_width(self, name: TableName) -> int:
        """F of the layers that read this file."""
        return name.ffn

    def same_device(self, first: str, second: str) -> bool:
        return device_id(self._device_word(first)) == device_id(self._device_word(second))

    def serves(self, key: Key, field: str, value: int | str) -> bool:
        if field == "device":
            return device_id(key.device) == device_id(self._device_word(str(value)))
        if field == "op":
            return value == (EXPERTS if key.op == DOWN_OP else key.op)
        if field == "dtype":
            return key.dtype in self._file_dtypes(str(value), key.ffn)
        # A name says nothing of the other fields, so its file serves all their values.
        return field not in ("experts", "ffn", "target") or getattr(key, field) == value

    def serves_layer(self, key: Key, fields: Mapping[str, int | str]) -> bool:
        if (dtype := str(fields.get("dtype"))) in KEY_WORDS:  # it may change what N counts
            width, word = self.imported_as(int(fields.get("ffn", 1)), dtype)
            fields = {**fields, "dtype": word, **({"ffn": width} if "ffn" in fields else {})}
        return super().serves_layer(key, fields)

    def _device_word(self, device: str) -> str:
        known = find_device(device)
        return self.spell_device(known.name if known else device)

    def _file_dtypes(self, dtype: str, ffn: int) -> set[str]:
        """The `key_dtype` of each file that a layer of this dtype and width may read."""
        if dtype not in DTYPE_WORDS:
            width, word = self.imported_as(ffn, dtype)
            # A file whose N is not the layer's F cannot be found by F.
            return {word} if engine_word(dtype) != dtype and width == ffn else {dtype}
        shapes = [Shape(1, 1, hidden, min(ffn, MAX_WIDTH), dtype) for hidden in _HIDDEN_SIZES]
        usual, *others = map(self.target.sharding.scale_block, shapes)
        blocks = [usual, *(block for block in others if block != shapes[0].weights.scale_block)]
        return {TableName(1, 1, "", DTYPE_WORDS[dtype], block).key_dtype for block in blocks}

    # Folders. Unless an engine overrides these, its tables lie side by side in one folder.

    def path(self, table: EngineTable, root: Path) -> Path:
        """Where the engine looks for this table when its variable names `root`."""
        return root / self.spell(table.name)

    def version_folder(self, triton: str | None) -> str:
        """The folder for the tables of a Triton version."""
        return ""

    def triton_of_folder(self, folder: str) -> str | None:
        """The inverse of `version_folder`; None for any other name."""
        return None

    def first_read(self, tables: Sequence[EngineTable], triton: str | None) -> EngineTable:
        """The one that the engine would find first, of several tables with one name."""
        return tables[0]

    def searched_folders(self, root: Path, triton: str | None) -> list[Path]:
        """The folders of the package's own tables, in the order of the engine's search."""
        return [root]

    def shipped_folder(self) -> Path | None:
        """The folder of the installed engine's own tables, or None if it is not installed."""
        return self.target.package.find(self.target.package.tables_folder)

    def shipped_table(self, name: str, triton: str | None = None) -> Path | None:
        """The file called `name` that the engine reads when no folder of the user's is set."""
        root = self.shipped_folder()
        folders = self.searched_folders(root, triton) if root else []
        return next((folder / name for folder in folders if (folder / name).is_file()), None)

    # Reading

    def is_table(self, path: Path) -> bool:
        return TableName.parse(saved_name(path)) is not None

    def read(self, path: Path) -> list[Entry]:
        name = checked_name(path)
        rows, tag = read_rows(path)
        folder = path.absolute().parent.name
        version = self.triton_of_folder(folder)
        table = EngineTable(name, rows, folder if version else "", tag)
        return table.to_entries(self.target.name, self.spell(name), tag or version, time.time())

    def claim_warning(self, line: str, name: TableName) -> Claim:
        return Claim.POSSIBLE

    def read_warning(self, text: str) -> MissingTable | None:
        line = unwrapped(text)
        name = table_named_in(line)
        if name is None:
            return None
        check_table_name(name)
        main = replace(name, down=False)
        file = main.format(", " if has_spaced_block(line) else self.block_separator)
        return MissingTable(
            target=self.target.name,
            claim=self.claim_warning(line, name),
            device=name.device,
            experts=name.experts,
            ffn=name.ffn,
            width=self.layer_width(name),
            dtypes=self._dtypes_reading(name),
            file=file,
            file_dtype=name.key_dtype,
            notes=tuple(self._warning_notes(name, file)),
        )

    def _dtypes_reading(self, name: TableName) -> tuple[str, ...]:
        word = name.key_dtype
        found = [dtype for dtype in DTYPE_WORDS if word in self._file_dtypes(dtype, name.ffn)]
        others = [dtype for dtype in self.target.dtypes if dtype in KEY_WORDS]
        found += [dtype for dtype in others if self.imported_as(name.ffn, dtype)[1] == word]
        if any(map(group_size, found)):  # the name has no group size, and none is the usual one
            return word, *found
        if found:
            return tuple(found)
        # Whole blocks, on a width for which the engine would usually split them.
        return (block_fp8_word(FP8_BLOCK) if word in DTYPE_WORDS else word,)

    def _warning_notes(self, name: TableName, file: str) -> Iterator[str]:
        if name.down:
            yield "the line asks for this layer's _down table, which is for the second GEMM alone"
        device = self._device_word(name.device)
        if (today := self.spell(replace(name, device=device, down=False))) != file:
            package = self.target.package
            yield f"the line is from an old release: {package.title} {package.oldest} reads {today}"

    # Writing

    @abstractmethod
    def layer_tables(self, layer: TunedLayer) -> dict[TableName, Rows]:
        """The files that a tuned layer needs, its main table first."""

    @abstractmethod
    def rival_kernel(self, name: TableName, device: Device, shape: Shape | None) -> str | None:
        """What the engine runs in place of its Triton kernel when left alone, if anything.

        An imported table has no shape.
        """

    def why_unread(self, device: Device, shape: Shape) -> str | None:
        rival = self.rival_kernel(self.table_name(device.name, shape), device, shape)
        return rival and unread_table(self, [rival])

    def export_warnings(self, out: Path, written: Sequence[ExportedFile]) -> Iterator[str]:
        """What could keep this engine from using the exported files as they are meant."""
        return iter(())

    def export(
        self,
        entries: Iterable[Entry],
        out: Path,
        *,
        devices: Iterable[Device] = (),
        triton: str | None = None,
    ) -> EngineExport:
        return export_tables(self, list(entries), out, devices, triton)


def saved_name(path: Path) -> str:
    """Browsers save a downloaded table under its percent-encoded name."""
    return unquote(path.name)


def checked_name(path: Path) -> TableName:
    name = TableName.parse(saved_name(path))
    if name is None:
        raise InputError(f"{path}: not named like an engine's table (E=...,N=...,device_name=...)")
    try:
        check_table_name(name)
    except InputError as error:
        raise InputError(f"{path}: {error}") from None
    return name
