"""SGLang keeps its tables in one folder for each Triton version."""

import re

from moetune.errors import InputError


def folder_name(triton: str) -> str:
    """The folder for a Triton version. SGLang's loader fails on any part that is not a number."""
    found = re.match(r"[0-9]{1,4}(\.[0-9]{1,4}){0,3}", triton)
    if found is None:
        raise InputError(f"a Triton version looks like 3.6.0, not {triton!r}")
    parts = found[0].split(".")
    parts += ["0"] * (3 - len(parts))
    return "triton_" + "_".join(parts)


def folder_version(folder: str) -> tuple[int, ...]:
    """The Triton version that a folder is named after; empty for any other name."""
    if re.fullmatch(r"triton(_[0-9]{1,4}){1,4}", folder) is None:
        return ()
    return tuple(int(part) for part in folder.split("_")[1:])
