"""Picks the stored rows of a layer, with the imported files that the layer would read."""

from collections.abc import Iterable, Mapping

from moetune.spec import Entry, Key, device_id
from moetune.targets.table_owners import table_owners


def has_value(key: Key, field: str, value: int | str) -> bool:
    if field == "device" and device_id(key.device) == device_id(str(value)):
        return True
    # An imported file names less than a whole layer, so only its owner can tell.
    if key.hidden is None and (files := table_owners().get(key.target)):
        return files.serves(key, field, value)
    return bool(getattr(key, field) == value)


def has_values(key: Key, fields: Mapping[str, int | str]) -> bool:
    if key.hidden is None and (files := table_owners().get(key.target)):
        layer = {field: value for field, value in fields.items() if field != "device"}
        is_on_device = "device" not in fields or has_value(key, "device", fields["device"])
        return is_on_device and files.serves_layer(key, layer)
    return all(has_value(key, field, value) for field, value in fields.items())


def choose(entries: Iterable[Entry], **wanted: int | str | None) -> list[Entry]:
    """The entries whose keys have every `wanted` value that is not None."""
    given = {field: value for field, value in wanted.items() if value is not None}
    return [entry for entry in entries if has_values(entry.key, given)]
