"""The files that `moetune export` writes for an engine, as one zip."""

import io
import re
import tempfile
import zipfile
from collections.abc import Iterable, Sequence
from pathlib import Path

from moetune.errors import InputError
from moetune.spec import Device, Entry
from moetune.targets.table_files import TableFiles

_FLAG = re.compile(r"--([a-z-]+) (?=['0-9])")


def zip_tables(
    files: TableFiles, rows: Sequence[Entry], devices: Iterable[Device], triton: str | None
) -> bytes:
    """Unpacked, it is the folder that the engine's variable must name."""
    packed = io.BytesIO()
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        try:
            files.export(rows, folder, devices=devices, triton=triton)
        except InputError as error:
            raise InputError(_flags_as_parameters(str(error))) from None
        with zipfile.ZipFile(packed, "w", zipfile.ZIP_DEFLATED) as archive:
            for path in sorted(filter(Path.is_file, folder.rglob("*"))):
                archive.write(path, path.relative_to(folder))
    return packed.getvalue()


def _flags_as_parameters(message: str) -> str:
    """An export says "choose one with --top-k 8", which is top_k=8 in a query."""
    return _FLAG.sub(lambda flag: flag[1].replace("-", "_") + "=", message)
