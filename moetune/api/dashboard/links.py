"""The addresses at which /v1/table gives what the filter finds."""

import re
from collections.abc import Sequence
from urllib.parse import urlencode

from moetune.api.dashboard.records import Record
from moetune.api.dashboard.search import Search, Value, serves
from moetune.spec import Key, device_id
from moetune.targets.table_owners import table_owners

_PARAMETERS = (
    "experts",
    "hidden",
    "ffn",
    "top_k",
    "dtype",
    "activation",
    "target",
    "op",
    "routing",
)
_SHOWN_NAMES = {"experts": "E", "tokens": "T", "hidden": "H", "ffn": "F", "top_k": "top-k"}


def download_links(layers: Sequence[Key], search: Search, triton: str) -> Record:
    """A link for each format that has rows among `layers`, and what of the filter they ignore."""
    if not layers:
        return {"links": [], "ignored": []}
    device = _one_device(layers, search)
    followed = _followed(layers, search)
    engines = [name for name in table_owners() if any(key.target == name for key in layers)]
    links = [
        *(
            _link(name, f"{name} tables", "zip", device, **followed, triton=triton)
            for name in engines
        ),
        *(
            _link(form, form.upper(), form, device, **followed, rows="all")
            for form in ("json", "csv")
        ),
    ]
    ignored = [_SHOWN_NAMES.get(field, field) for field in search.values if field not in followed]
    if search.device_words and device is None:
        ignored.append("device")
    return {"links": links, "ignored": ignored}


def _one_device(layers: Sequence[Key], search: Search) -> str | None:
    is_one = len({device_id(key.device) for key in layers}) == 1
    return layers[0].device if is_one and (search.device or search.device_words) else None


def _followed(layers: Sequence[Key], search: Search) -> dict[str, Value]:
    """A parameter takes one value, so it is sent only if one finds all that the filter does."""
    followed = {}
    for field in _PARAMETERS:
        for value in search.values.get(field, ()):
            if field not in followed and all(serves(key, field, value) for key in layers):
                followed[field] = value
    return followed


def _link(form: str, title: str, suffix: str, device: str | None, **more: Value) -> Record:
    given = {"format": form, "device": device, **more}
    contents = "table" if form == suffix else form
    place = re.sub(r"[^A-Za-z0-9]+", "_", device) if device else "all"
    return {
        "format": form,
        "title": title,
        "url": f"v1/table?{urlencode({name: value for name, value in given.items() if value})}",
        "file": f"moetune-{contents}-{place}.{suffix}",
    }
