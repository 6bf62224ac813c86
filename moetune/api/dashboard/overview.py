"""The views of all that the filter finds: totals, coverage, stale rows and the miss queue."""

import statistics
from collections.abc import Iterator, Sequence
from itertools import chain
from typing import NamedTuple

from moetune.api.dashboard.records import Page, Record, layer_record
from moetune.api.dashboard.search import SHIPPED, Search
from moetune.api.dashboard.shipped import shipped_layers
from moetune.api.dashboard.staleness import Staleness
from moetune.db.misses import Miss, MissQueue
from moetune.spec import Entry, Key, device_id
from moetune.spec.versions import release
from moetune.table import Table
from moetune.table.vocabulary import is_engine_key


class Found(NamedTuple):
    """The rows of one layer that the filter finds."""

    key: Key
    rows: Sequence[Entry]
    why_stale: Sequence[str]  # of each row
    withdrawn: Sequence[Entry]
    shipped: Sequence[Entry]

    def judged(self) -> Iterator[tuple[Entry, str]]:
        return zip(self.rows, self.why_stale, strict=True)


def find_layers(table: Table, search: Search, staleness: Staleness) -> list[Found]:
    """With those whose every row was withdrawn, or their history could not be opened.

    Shipped rows are the same in every service, so they are found only by a filter.
    """
    shipped = shipped_layers(table.withdrawn_configs) if search.is_typed else {}
    withdrawn, shipped_search = Table(table.withdrawn).layers, search.among_shipped()
    layers = []
    for key in dict.fromkeys(chain(table.layers, withdrawn, shipped)):
        rows = search.rows_of(table.layers.get(key, ()))
        others = (
            search.rows_of(withdrawn.get(key, ())),
            shipped_search.rows_of(shipped.get(key, ())),
        )
        if first := next(chain(rows, *others), None):
            layers.append(Found(first.key, rows, staleness.of_layer(rows), *others))
    # Tuned layers first: an engine's tables are many, and have no times to show.
    return sorted(layers, key=lambda layer: is_engine_key(layer.key))


def overview(layers: Sequence[Found], layers_page: Page, stale_page: Page) -> Record:
    served = [layer for layer in layers if layer.rows]
    stale = [(row, why) for layer in served for row, why in layer.judged() if why]
    shown_layers, layers_place = layers_page.cut(layers)
    shown_stale, stale_place = stale_page.cut(stale)
    return {
        "totals": {
            "configs": sum(len(layer.rows) for layer in served),
            "layers": len(served),
            "devices": len({device_id(layer.key.device) for layer in served}),
            "stale": len(stale),
        },
        "layers": [_coverage(layer) for layer in shown_layers],
        "layers_page": layers_place,
        "stale": [
            row.key._asdict() | layer_record(row.key) | {"reason": why} for row, why in shown_stale
        ],
        "stale_page": stale_place,
    }


def _coverage(layer: Found) -> Record:
    rows = layer.rows
    used = rows or layer.shipped
    ratios = [row.default_us / row.latency_us for row in used if row.default_us and row.latency_us]
    tokens = {row.key.tokens for row in rows}
    fresh = {row.key.tokens for row, why in layer.judged() if not why}
    return layer_record(layer.key) | {
        "tokens": sorted(tokens),
        "stale_tokens": sorted(tokens - fresh),
        "withdrawn_tokens": sorted({row.key.tokens for row in layer.withdrawn} - tokens),
        "shipped_tokens": sorted({row.key.tokens for row in layer.shipped} - tokens),
        "tritons": sorted({row.toolchain.triton or "unknown" for row in used}, key=release),
        "origins": sorted({row.origin.value for row in rows}) + [SHIPPED] * bool(layer.shipped),
        "speedup": statistics.geometric_mean(ratios) if ratios else None,
    }


def find_misses(queue: MissQueue, search: Search) -> list[Miss]:
    return [
        miss
        for miss in queue.pending(search.device)
        if search.has_layer(miss.key) and search.has_tokens(miss.key.tokens)
    ]


def miss_list(misses: Sequence[Miss], page: Page) -> Record:
    shown, place = page.cut(misses)
    return {"misses": [_miss_record(miss) for miss in shown], "page": place}


def _miss_record(miss: Miss) -> Record:
    copied = {name: getattr(miss, name) for name in ("requests", "state", "worker", "error")}
    asked = {"tokens": miss.key.tokens, "revalidation": miss.toolchain is not None}
    return layer_record(miss.key) | copied | asked
