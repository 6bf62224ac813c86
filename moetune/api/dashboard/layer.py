"""The view of one layer: its best configs, its former winners and its runs."""

from moetune.api.dashboard.records import Record, former_winners, layer_record, row_record
from moetune.api.dashboard.runs import run_record
from moetune.api.dashboard.staleness import Staleness
from moetune.db.store import Store
from moetune.ops import find_shape
from moetune.spec import Key, Run
from moetune.spec.evidence import UnknownShape
from moetune.table import Table

_MAX_RUNS = 200  # in the layer's own menu; the list of all runs has pages


def layer_view(store: Store, table: Table, key: Key, staleness: Staleness) -> Record:
    best = table.layers.get(key.layer, ())
    reasons = staleness.of_layer(best)
    former = former_winners(store, key)
    runs = _runs(store, key)
    name = layer_record(key) if best or former or runs else {"layer": None}
    return name | {
        "best": [
            row_record(row) | {"state": "best", "stale": why}
            for row, why in zip(best, reasons, strict=True)
        ],
        "replaced": [row_record(past.entry) | {"state": past.fate.value} for past in former],
        "runs": [run_record(run) for run in reversed(runs)],
    }


def _runs(store: Store, key: Key) -> list[Run]:
    if not (key.hidden and key.top_k):  # an engine's own table, which no run made
        return []
    shape = find_shape(key) or UnknownShape.of(key)
    return store.runs(shape, key.device, key.target, key.routing, _MAX_RUNS)
