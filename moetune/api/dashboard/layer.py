"""The view of one layer: its best configs, its former winners and its runs."""

from collections.abc import Sequence

from moetune.api.dashboard.records import Record, former_winners, layer_record, row_record
from moetune.api.dashboard.runs import run_record
from moetune.api.dashboard.shipped import shipped_layers
from moetune.api.dashboard.staleness import Staleness
from moetune.db.store import Store
from moetune.ops import find_shape
from moetune.spec import Entry, Key, Run
from moetune.spec.evidence import UnknownShape
from moetune.table import Table

_MAX_RUNS = 200  # in the layer's own menu; the list of all runs has pages


def layer_view(store: Store, table: Table, key: Key, staleness: Staleness) -> Record:
    def judged(rows: Sequence[Entry], state: str) -> list[Record]:
        pairs = zip(rows, staleness.of_layer(rows), strict=True)
        return [row_record(row) | {"state": state, "stale": why} for row, why in pairs]

    former = former_winners(store, key)
    lists = {
        "best": judged(table.layers.get(key.layer, ()), "best"),
        "shipped": judged(shipped_layers(table.withdrawn_configs).get(key.layer, ()), "shipped"),
        "replaced": [row_record(past.entry) | {"state": past.fate.value} for past in former],
        "runs": [run_record(run) for run in reversed(_runs(store, key))],
    }
    return (layer_record(key) if any(lists.values()) else {"layer": None}) | lists


def _runs(store: Store, key: Key) -> list[Run]:
    if not (key.hidden and key.top_k):  # an engine's own table, which no run made
        return []
    shape = find_shape(key) or UnknownShape.of(key)
    return store.runs(shape, key.device, key.target, key.routing, _MAX_RUNS)
