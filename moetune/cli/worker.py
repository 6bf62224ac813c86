"""moetune worker."""

import signal
from pathlib import Path
from typing import Annotated

import typer

from moetune.cli.options import Db, Json
from moetune.cli.output import note, print_json
from moetune.errors import InputError, MoetuneError
from moetune.spec import settings
from moetune.targets import get_target, load_target, target_names


def worker(
    url: Annotated[str, typer.Argument(metavar="URL", help="The service. Needs MOETUNE_TOKEN.")],
    gpu: Annotated[int, typer.Option(min=0, help="Position among the visible GPUs.")] = 0,
    target: Annotated[
        list[str] | None,
        typer.Option(
            metavar="NAME|MODULE:ATTRIBUTE",
            help="A kernel to take misses for; repeat it. Default: those installed.",
        ),
    ] = None,
    replay: Annotated[
        list[Path] | None,
        typer.Option(metavar="SWEEP", help="Work from a recorded sweep, not a GPU; repeat it."),
    ] = None,
    budget: Annotated[
        str | None, typer.Option(metavar="TIME", help="For each layer, as for `tune`.")
    ] = None,
    trials: Annotated[int | None, typer.Option(min=1, help="Configs per token count.")] = None,
    once: Annotated[
        bool, typer.Option("--once", help="Exit when there is nothing left to take.")
    ] = False,
    poll: Annotated[str, typer.Option(metavar="TIME", help="Between looks at the queue.")] = "5s",
    lease: Annotated[
        str, typer.Option(metavar="TIME", help="After this long a dead worker's misses are free.")
    ] = "60s",
    db: Db = None,
    as_json: Json = False,
) -> None:
    """Tune a service's misses for this device, re-time its stale rows, and push the results."""
    from moetune.db.store import Store
    from moetune.fleet.service import Service
    from moetune.fleet.worker import Worker, gpu_ability, replay_ability
    from moetune.tuner.request import MAX_BUDGET_S

    budget_s = None if budget is None else _seconds("--budget", budget, 0.001, MAX_BUDGET_S)
    poll_s, lease_s = _seconds("--poll", poll, 0.01, 3600), _seconds("--lease", lease, 1, 3600)
    named = [load_target(text).name for text in target or ()]
    if target and replay:
        raise InputError("a sweep names its own target: give --target or --replay, not both")
    targets = named or list(filter(_is_installed, target_names()))

    with Service(url, settings.token()) as service:
        abilities = [replay_ability(path) for path in replay or ()] or [gpu_ability(gpu, targets)]
        with Store(db) as store:
            tuner = Worker(service, store, abilities, note, budget_s, trials, lease_s)
            devices = ", ".join(sorted({ability.device for ability in abilities}))
            note(f"taking misses for {devices} from {service.url}")
            # Supervisors stop a process with SIGTERM, and the lease should be free at once.
            previous = signal.signal(signal.SIGTERM, signal.default_int_handler)
            try:
                tuner.work(poll_s, once)
            except KeyboardInterrupt:
                note("stopped")
            finally:
                signal.signal(signal.SIGTERM, previous)
    if as_json:
        print_json({"leases": tuner.done})
    if once and (failed := sum(bool(record["error"]) for record in tuner.done)):
        raise MoetuneError(f"{failed} of {len(tuner.done)} leases failed")


def _is_installed(name: str) -> bool:
    try:
        get_target(name).check_installed()
    except InputError:
        return False
    return True


def _seconds(flag: str, text: str, least_s: float, most_s: float) -> float:
    from moetune.tuner.request import parse_duration_s

    refusal = InputError(f"{flag} must be a time from {least_s:g}s to {most_s:g}s, not {text!r}")
    try:
        seconds = parse_duration_s(text)
    except InputError:
        raise refusal from None
    if not least_s <= seconds <= most_s:
        raise refusal
    return seconds


def register(app: typer.Typer) -> None:
    app.command()(worker)
