"""Adding runs and trials, each at most once, inside the caller's write transaction."""

from collections.abc import Iterable

from sqlalchemy import Connection, insert, select, update

from moetune.db import encoding
from moetune.db.results import put_devices
from moetune.db.schema import runs, trials
from moetune.db.winners import batches
from moetune.errors import InputError
from moetune.spec import Origin, Run, Trial


def put_run(connection: Connection, run: Run) -> bool:
    """Whether the run is new. One that is known takes only its finishing time."""
    known = connection.execute(select(runs).where(runs.c.id == run.id)).first()
    if known is None:
        # A real card knows its limits better than a recording or the catalogue does.
        put_devices(connection, [run.device], overwrite=run.origin is Origin.MEASURED)
        connection.execute(insert(runs), encoding.run_row(run))
    elif encoding.read_run(known).key(1).identity != run.key(1).identity:
        raise InputError(f"run {run.id} is already stored, for another layer")
    elif known.finished_at is None and run.finished_at is not None:
        connection.execute(update(runs).filter_by(id=run.id).values(finished_at=run.finished_at))
    return known is None


def put_trials(connection: Connection, offered: Iterable[Trial]) -> int:
    """Returns how many of the trials are new."""
    added = 0
    for batch in batches(offered):
        new = {(trial.run_id, trial.number): trial for trial in reversed(batch)}
        run_ids = {trial.run_id for trial in batch}
        stored = connection.scalars(select(runs.c.id).where(runs.c.id.in_(run_ids)))
        if unknown := run_ids.difference(stored):
            raise InputError(f"a trial belongs to run {min(unknown)}, which is not stored")
        query = select(trials.c.run_id, trials.c.number).where(
            trials.c.run_id.in_(run_ids), trials.c.number.in_({trial.number for trial in batch})
        )
        for run_id, number in connection.execute(query):
            new.pop((run_id, number), None)
        if new:
            connection.execute(
                insert(trials), [encoding.trial_row(new[id_]) for id_ in sorted(new)]
            )
        added += len(new)
    return added
