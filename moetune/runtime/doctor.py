"""What the ops would find on this machine, what is wrong with it, and the command for each fix."""

import platform
import shlex
from collections.abc import Sequence
from dataclasses import asdict, dataclass, field
from typing import Any

from moetune import __version__
from moetune.errors import MoetuneError, NoGpuError
from moetune.runtime.resolver import Resolver
from moetune.runtime.shipped import shipped_table
from moetune.runtime.sources import is_service, is_table_file, printable, read_source
from moetune.spec import DEFAULT_TOKENS, GROUPED_MM, Device, Entry, Origin, Shape, settings
from moetune.spec.devices import cautious_device, local_device
from moetune.spec.versions import installed_version
from moetune.table import Table
from moetune.table.query import Query
from moetune.targets import get_target
from moetune.targets.native.revision import native_revision

_PACKAGES = ("torch", "triton", "transformers", "vllm", "sglang")


@dataclass(frozen=True)
class Problem:
    what: str
    fix: str


@dataclass
class Findings:
    source: str
    versions: dict[str, str | None]
    device: Device | None = None
    shipped_rows: int = 0
    layers: list[dict[str, Any]] = field(default_factory=list)  # what the source holds
    lookups: list[dict[str, Any]] = field(default_factory=list)  # of the layer that was asked for
    problems: list[Problem] = field(default_factory=list)
    gemms: list[dict[str, Any]] = field(default_factory=list)  # as `layers`, for grouped_mm

    def to_dict(self) -> dict[str, Any]:
        return asdict(self)


def examine(db: str | None, device_name: str | None, shape: Shape | None) -> Findings:
    """With no GPU and no `device_name`, the rows of every device in the source are examined."""
    location = db or settings.source()
    versions: dict[str, str | None] = {"moetune": __version__, "kernels": native_revision()}
    versions |= {"python": platform.python_version()} | {p: installed_version(p) for p in _PACKAGES}
    found = Findings(printable(location), versions)
    if device_name is not None:
        found.device = cautious_device(device_name)
    elif not (versions["torch"] and versions["triton"]):
        found.problems.append(
            Problem("the ops need torch and Triton", "pip install 'moetune[gpu]'")
        )
    else:
        try:
            found.device = local_device()
        except NoGpuError:
            found.problems.append(Problem("torch finds no GPU", "nvidia-smi"))
        else:
            found.problems += _triton_problems(found.device)

    resolver = Resolver(location)
    table = _read(found, resolver, location)
    if device_name is not None:
        if not (location and is_service(location)):
            table.check_device(device_name)
        # The limits that were recorded on the GPU itself count, not the ones assumed so far.
        if (recorded := table.find_device(device_name)) not in (None, found.device):
            found.device, found.problems = recorded, []
            table = _read(found, resolver, location)
    store = _store_flag(location)
    _survey(found, table.for_triton(), store)
    if found.device is not None:
        shipped = shipped_table(found.device.name).entries
        found.shipped_rows = len(shipped)
        tuned = any(layer["target"] == "native" for layer in found.layers)
        if shape is not None:
            _look_up(found, resolver, found.device, shape, store)
        elif not tuned and (what := _shipped_problem(found.device, shipped)):
            found.problems.append(Problem(what, f"moetune tune --model MODEL{store}"))
    return found


def _triton_problems(device: Device) -> list[Problem]:
    if device.capability != 90:
        return []
    from moetune.kernels import triton_api  # imports Triton

    if reason := triton_api.why_no_hopper():
        major, minor = triton_api.NEWEST_TESTED
        return [Problem(reason, f"pip install 'triton=={major}.{minor}.*'")]
    return []


def _shipped_problem(device: Device, shipped: Sequence[Entry]) -> str | None:
    """What is wrong with relying on the package's own rows, if anything."""
    if not shipped:
        return f"nothing is tuned for {device.name}, so the ops use the default rule"
    installed = get_target("native").toolchain()
    changes = sorted({text for row in shipped for text in row.toolchain.differences(installed)})
    return f"the shipped rows are stale: {'; '.join(changes)}" if changes else None


def _read(found: Findings, resolver: Resolver, location: str | None) -> Table:
    service = location is not None and is_service(location)
    fix = "moetune serve" if service else "export MOETUNE_SOURCE=URL|DATABASE|TABLE"
    try:
        if found.device is not None:
            source = resolver.open(found.device)
            source.close()
            if source.error:
                found.problems.append(Problem(f"{found.source}: {source.error}", fix))
            return source.table
        if not service:
            return read_source(location, None)
        what = "a service is asked for one device's table"
        found.problems.append(Problem(what, "moetune doctor --device NAME"))
    except MoetuneError as error:
        found.problems.append(Problem(str(error), fix))
    return Table()


def _store_flag(location: str | None) -> str:
    """What makes a tuning command put its result where the ops look."""
    if location is None:
        return ""
    if is_service(location):
        return f" --push {shlex.quote(printable(location).partition('?')[0])}"
    quoted = shlex.quote(printable(location))
    if is_table_file(location):  # exporting alone would drop the rows that only the file has
        return f" && moetune import {quoted} && moetune export --out {quoted}"
    return f" --db {quoted}"


def _survey(found: Findings, table: Table, store: str) -> None:
    for layer, entries in table.layers.items():
        if (shape := layer.shape) is None:
            continue
        key, stale, unusable = entries[0].key, [], []
        for entry in entries:
            query = Query.of(key.device, shape, entry.key.tokens, key.target, key.routing)
            answer = table.lookup(query, device=found.device)
            if answer.match != "exact":
                unusable.append(query.tokens)
            elif answer.stale:
                stale.append(query.tokens)
        (found.gemms if shape.op == GROUPED_MM else found.layers).append(
            {"device": key.device, **asdict(shape), "target": key.target, "routing": key.routing}
            | {"rows": len(entries), "stale": len(stale), "unusable": len(unusable)}
        )
        flags = f"{shape.as_flags()} --target {key.target}"
        if stale:
            # `revalidate` re-times measured rows beside finalists that only a database holds.
            measured = all(e.origin == Origin.MEASURED for e in entries if e.key.tokens in stale)
            in_database = not store or store.startswith(" --db")
            command = "revalidate" if measured and in_database else "tune"
            what = f"{key.device}: rows from another Triton or kernel, at T={_listed(stale)}"
            found.problems.append(Problem(what, f"moetune {command} {flags}{store}"))
        if unusable:
            what = f"{key.device}: rows that it cannot run, at T={_listed(unusable)}"
            fix = f"moetune tune {flags} --tokens {_listed(unusable)}{store}"
            found.problems.append(Problem(what, fix))


def _look_up(found: Findings, resolver: Resolver, device: Device, shape: Shape, store: str) -> None:
    untuned = []
    for tokens in DEFAULT_TOKENS:
        answer = resolver.resolve(device, shape, tokens)
        found.lookups.append(
            {
                "tokens": tokens,
                "match": answer.match,
                "stale": answer.stale,
                "source": answer.source,
            }
        )
        if answer.match != "exact" or answer.stale:
            untuned.append(tokens)
    if untuned:
        what = f"this layer has no fresh, exact config at T={_listed(untuned)}"
        fix = f"moetune tune {shape.as_flags()} --tokens {_listed(untuned)}{store}"
        found.problems.append(Problem(what, fix))


def _listed(tokens: Sequence[int]) -> str:
    return ",".join(map(str, tokens))
