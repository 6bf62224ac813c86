"""The tuning table, and the lookup among its own rows. answers.py adds the shipped ones."""

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from difflib import get_close_matches
from functools import cached_property, lru_cache

from moetune.errors import InputError, UnknownDeviceError
from moetune.ops import OPS
from moetune.spec import MAX_EXPERTS, Config, Device, Entry, Key, Origin, Toolchain, device_id
from moetune.spec.bulk import collector_paused
from moetune.spec.devices import CATALOGUE, cautious_device, find_device
from moetune.spec.versions import installed_triton
from moetune.table.query import Answer, Match, Query
from moetune.table.series import MAX_TOKEN_RATIO, QUALIFIERS, Series, choose_imported, choose_tuned
from moetune.table.toolchains import rows_for, slot_of
from moetune.table.verdicts import assumed_shape, brief_config, why_unusable
from moetune.table.vocabulary import FIRST_RELEASE
from moetune.targets import get_target
from moetune.weights import dtypes

__all__ = ["Table", "key_order", "unknown_device", "why_unusable"]

_DEFAULT = Key._field_defaults
# Each op gives the sizes a meaning of its own, so its rows answer only the queries for that op.
_Layer = tuple[str, int, int | None, int, str]  # device id, E, H, F and op


class Table:
    """Best configs, immutable and indexed: one for each key and Triton release.

    Of two entries for one such place, the later is kept. `withdrawn` holds the rows that were
    taken back, whose configs a shipped table must not supply either.
    """

    def __init__(
        self,
        entries: Iterable[Entry] = (),
        devices: Iterable[Device] = (),
        withdrawn: Iterable[Entry] = (),
    ) -> None:
        self.withdrawn = tuple(withdrawn)
        self._layers: dict[_Layer, tuple[Series, ...]] = {}
        self._devices: dict[str, Device] = {}
        self._names: dict[str, str] = {}
        self._add(entries, devices)

    @collector_paused()
    def _add(self, entries: Iterable[Entry], devices: Iterable[Device]) -> None:
        self._devices.update({device_id(device.name): device for device in devices})
        grouped: dict[tuple[object, ...], list[Entry]] = defaultdict(list)
        for entry in entries:
            key = entry.key
            grouped[device_id(key.device), key.experts, key[3:]].append(entry)
        for rows in grouped.values():
            key = rows[0].key
            layer = _layer_of(key)
            self._names.setdefault(layer[0], key.device)
            others = []
            for series in self._layers.get(layer, ()):
                if series.key[3:] == key[3:]:
                    rows = series.entries + rows
                else:
                    others.append(series)
            self._layers[layer] = (*others, Series(rows))

    def _remove(self, entries: Iterable[Entry]) -> None:
        gone = set(map(slot_of, entries))
        for key in {key.layer for key, _ in gone}:
            kept = []
            for series in self._layers.pop(_layer_of(key), ()):
                if series.key[3:] != key[3:]:
                    kept.append(series)
                elif rows := [row for row in series.entries if slot_of(row) not in gone]:
                    kept.append(Series(rows))
            if kept:
                self._layers[_layer_of(key)] = tuple(kept)
        if gone:
            self._names = {layer[0]: self._names[layer[0]] for layer in self._layers}

    def updated(
        self,
        entries: Iterable[Entry],
        devices: Iterable[Device] = (),
        removed: Iterable[Entry] = (),
        withdrawn: Iterable[Entry] | None = None,
    ) -> "Table":
        """A table with these rows added or replaced. Only their part of the index is rebuilt.

        The `removed` rows' places are emptied first. `withdrawn`, if given, is the whole list.
        """
        table = Table((), self.devices, self.withdrawn if withdrawn is None else withdrawn)
        table._layers, table._names = dict(self._layers), dict(self._names)
        table._remove(removed)
        table._add(entries, devices)
        return table

    def for_triton(self, triton: str | None = None) -> "Table":
        """One row of each key: the one that this Triton gets, by default the installed one."""
        rows = rows_for(self.entries, triton or installed_triton())
        return Table(rows, self.devices, self.withdrawn)

    @cached_property
    def layers(self) -> Mapping[Key, Sequence[Entry]]:
        """The rows under each `Key.layer`, by ascending token count, which may repeat."""
        every = [series for layer in self._layers.values() for series in layer]
        every.sort(key=lambda series: key_order(series.key))
        return {series.key.layer: series.entries for series in every}

    @cached_property
    def entries(self) -> tuple[Entry, ...]:
        """Every row, ordered by device, layer, qualifiers and token count."""
        return tuple(entry for rows in self.layers.values() for entry in rows)

    @cached_property
    def withdrawn_configs(self) -> frozenset[tuple[Key, Config]]:
        """Each withdrawn row's key identity, and its config in brief."""
        return frozenset((e.key.identity, brief_config(e.key, e.config)) for e in self.withdrawn)

    def has_layer(self, key: Key) -> bool:
        """Whether any row has this key's device, op, E, H and F."""
        return _layer_of(key) in self._layers

    @property
    def devices(self) -> tuple[Device, ...]:
        """The devices whose limits were recorded."""
        return tuple(self._devices[name] for name in sorted(self._devices))

    @property
    def device_names(self) -> tuple[str, ...]:
        """One spelling of each device that has rows."""
        return tuple(self._names[name] for name in sorted(self._names))

    def find_device(self, name: str) -> Device | None:
        """A device's limits as recorded, else as in the catalogue."""
        return self._devices.get(device_id(name)) or find_device(name)

    def check_device(self, name: str) -> None:
        """Raise UnknownDeviceError unless the table or the catalogue knows the device."""
        if device_id(name) not in self._names and not self.find_device(name):
            raise unknown_device(name, [*self.device_names, *(d.name for d in self.devices)])

    def for_device(self, name: str) -> "Table":
        """The part of the table that concerns one device."""
        wanted = device_id(name)
        table = Table((), [self._devices[wanted]] if wanted in self._devices else [])
        table.withdrawn = tuple(e for e in self.withdrawn if device_id(e.key.device) == wanted)
        table._layers = {layer: s for layer, s in self._layers.items() if layer[0] == wanted}
        table._names = {wanted: self._names[wanted]} if wanted in self._names else {}
        return table

    def lookup(
        self, query: Query, toolchain: Toolchain | None = None, device: Device | None = None
    ) -> Answer:
        """The config for a query: a stored one that fits the device, else the default rule's.

        `toolchain` is the caller's, which chooses among a key's rows and judges staleness; None
        means this installation's. `device` gives the caller's real limits, where it knows them.
        """
        name = device_id(query.device)
        device = device or self._devices.get(name) or find_device(query.device)
        if device is None:
            self.check_device(query.device)
        spelling = device.name if device else self._names[name]
        why = "nothing is stored for this layer"

        op = query.op or _DEFAULT["op"]
        stored = self._layers.get((name, query.experts, query.hidden, query.ffn, op), ())
        if tuned := choose_tuned(stored, query):
            key = Key(spelling, query.experts, query.tokens, *tuned.key[3:])
            found = _from_series(tuned, key, toolchain, device)
            if isinstance(found, Answer):
                return found
            # The layer's own rows have settled the qualifiers for the other sources too.
            settled = {name: getattr(key, name) for name in QUALIFIERS}
            settled["variant"] = key.variant or query.variant  # leaves an engine's folder open
            why, query = found, replace(query, **settled)
        elif stored:
            why = "this layer is stored only with other qualifiers, or with unknown values"

        if stored := self._layers.get((name, query.experts, None, query.ffn, op), ()):
            triton = toolchain.triton if toolchain else installed_triton()
            if imported := choose_imported(stored, query, triton):
                known = imported.key
                query = replace(query, target=known.target)
                key = _filled(query, spelling, known.dtype)._replace(variant=known.variant)
                found = _from_series(imported, key, toolchain, device)
                if isinstance(found, Answer):
                    return found
                why = why if tuned else found
                query = replace(query, dtype=key.dtype) if key.dtype in dtypes() else query
        return _from_rule(_filled(query, spelling), device, why)


def unknown_device(name: str, stored: Iterable[str]) -> UnknownDeviceError:
    """The error for a device that is neither stored nor in the catalogue, with likely meanings."""
    wanted = device_id(name)
    known = {device_id(other): other for other in (*(d.name for d in CATALOGUE), *stored)}
    close = [other for other in known if wanted and wanted in other]
    close = close or get_close_matches(wanted, known, cutoff=0.7)
    listed = ", ".join(known[other] for other in (close or sorted(known))[:20])
    hint = f"did you mean {listed}?" if close else f"known devices include {listed}"
    return UnknownDeviceError(f"unknown device {name!r}: {hint}")


def _layer_of(key: Key) -> _Layer:
    return device_id(key.device), key.experts, key.hidden, key.ffn, key.op


def key_order(key: Key) -> tuple[object, ...]:
    """Sorts keys by device, layer and qualifiers."""
    return device_id(key.device), key.experts, key.hidden or 0, key.ffn, key.top_k or 0, key[6:]


def _filled(query: Query, device: str, dtype: str = _DEFAULT["dtype"]) -> Key:
    """The query's key, with defaults for the qualifiers that it leaves open."""
    key = Key(
        device,
        query.experts,
        query.tokens,
        query.hidden,
        query.ffn,
        query.top_k,
        query.dtype or dtype,
        query.activation or _DEFAULT["activation"],
        query.target or _DEFAULT["target"],
        query.op or _DEFAULT["op"],
        query.routing or _DEFAULT["routing"],
    )
    if (op := OPS.get(key.op)) is None:  # an op of an engine's own tables
        return key
    # Where the op's ordinary form has no variant, another word may be an engine's folder.
    is_folder = not op.variants[0] and query.variant not in op.variants
    variant = "" if is_folder else query.variant or op.variants[0]
    # An op that routes nothing has a top-k of 1 at any size, which is then no assumption.
    top_k = key.top_k or (1 if op.assumed_top_k(MAX_EXPERTS) == 1 else None)
    return key._replace(top_k=top_k, variant=variant)


def _from_series(
    series: Series, key: Key, toolchain: Toolchain | None, device: Device | None
) -> Answer | str:
    """The closest row that the device can run, or why there is none."""
    unusable = ""
    for index in series.near(key.tokens, toolchain.triton if toolchain else installed_triton()):
        entry = series.entries[index]
        tuned_at = entry.key.tokens
        if not entry.origin.is_known:
            unusable = unusable or f"the row at T={tuned_at} has an unknown origin ({entry.origin})"
            continue
        if device and (why := series.why_unusable(index, device, key)):
            unusable = unusable or f"the config stored at T={tuned_at} is not usable ({why})"
            continue
        match: Match = "exact" if tuned_at == key.tokens else "nearest"
        reasons = [_provenance(entry)]
        if match == "nearest":
            reasons.append(f"the closest usable row to T={key.tokens}")
        if unusable:
            reasons.append(unusable)
        if changes := series.why_stale(index, toolchain):
            reasons.append(f"stale: {changes}")
        return Answer(match, entry.config, bool(changes), "; ".join(reasons), entry, key)
    return unusable or f"no stored token count is within {MAX_TOKEN_RATIO}x of T={key.tokens}"


def _provenance(entry: Entry) -> str:
    key = entry.key
    if entry.origin is Origin.MEASURED:
        return f"measured at T={key.tokens}"
    if entry.origin is Origin.REPLAYED:
        return f"replayed from a recorded sweep at T={key.tokens}"
    lacks = ", which names neither H nor top-k" if key.hidden is None else ""
    return f"imported at T={key.tokens} from a {key.target} table{lacks}"


@lru_cache(maxsize=4096)
def _from_rule(key: Key, device: Device | None, why: str) -> Answer:
    target = get_target(key.target)
    target.check_op(key.op)
    if key.dtype not in dtypes():
        known = ", ".join(target.dtypes)
        raise InputError(f"{why}; for a default, dtype must be one of {known}, not {key.dtype!r}")
    shape, caveat = assumed_shape(key), ""
    try:
        target.check_shape(shape)
    except InputError as error:
        if not FIRST_RELEASE.knows(key):  # that release gave these a default, and callers expect it
            raise InputError(f"{why}, and there is no default: {error}") from None
        caveat = f"; but {error}"
    limits = device or cautious_device(key.device)
    config = target.default_config(limits, shape, key.tokens)
    reason = f"{why}; the default rule of the {key.target} kernel, not measured"
    if key.top_k is None:
        reason += f", assuming top-k {shape.top_k}"
    if device is None:
        reason += ", for the smallest supported GPU since this one's limits are unknown"
    return Answer("default", config, False, reason + caveat, None, key)
