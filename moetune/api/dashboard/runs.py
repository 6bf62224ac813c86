"""The views of tuning runs: their list, and one run's trials, winners and verdicts."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace

from moetune.api.dashboard.records import Page, Record, former_winners, layer_record, row_record
from moetune.api.dashboard.search import Search
from moetune.db.store import Store
from moetune.formats.records import trial_to_record
from moetune.spec import Entry, Run, Status, Trial
from moetune.table.verdicts import brief_config, brief_entry

_MAX_DETAIL_LENGTH = 600  # a compiler's message may run to pages


def run_record(run: Run) -> Record:
    return {
        "id": run.id,
        "started_at": run.started_at,
        "finished": run.finished_at is not None,
        "origin": run.origin.value,
        "triton": run.toolchain.triton,
    }


def run_list(store: Store, search: Search, page: Page) -> Record:
    """Latest first. A run is here whether or not it left a row in the table."""
    found = [run for run in reversed(store.runs(device=search.device)) if search.has_run(run)]
    shown, place = page.cut(found)
    return {
        "runs": [
            run_record(run) | layer_record(run.key(1)) | _counts(store.trials(run.id))
            for run in shown
        ],
        "page": place,
    }


def run_view(store: Store, run_id: str | None) -> Record:
    run = store.run(run_id) if run_id else None
    if run is None:
        return {"run": None, "outcomes": [], "trials": []}
    trials = store.trials(run.id)
    by_tokens: dict[int, list[Trial]] = defaultdict(list)
    for trial in trials:
        by_tokens[trial.tokens].append(trial)
    winners = _stored_winners(store, run)
    return {
        "run": run_record(run) | layer_record(run.key(1)),
        "outcomes": [
            {"tokens": tokens} | _counts(tried) | _outcome(run, tried, winners.get(tokens))
            for tokens, tried in sorted(by_tokens.items())
        ],
        "trials": [trial_to_record(_shortened(run, trial)) for trial in trials],
    }


def _counts(trials: Sequence[Trial]) -> Record:
    return {"trials": len(trials), "failed": sum(t.status is not Status.OK for t in trials)}


def _shortened(run: Run, trial: Trial) -> Trial:
    detail = trial.detail
    if len(detail) > _MAX_DETAIL_LENGTH:  # a traceback ends with its cause
        detail = f"{detail[: _MAX_DETAIL_LENGTH // 2]} … {detail[-_MAX_DETAIL_LENGTH // 2 :]}"
    return replace(trial, config=brief_config(run.key(trial.tokens), trial.config), detail=detail)


def _stored_winners(store: Store, run: Run) -> dict[int, Entry]:
    """By token count, whether they are still served or not."""
    table = store.table(run.device.name, experts=run.shape.experts, ffn=run.shape.ffn)
    rows = list(table.layers.get(run.key(1).layer, ()))
    rows += [past.entry for past in former_winners(store, run.key(1))]
    return {row.key.tokens: row for row in rows if row.run_id == run.id}


def _outcome(run: Run, trials: Sequence[Trial], winner: Entry | None) -> Record:
    """A verdict is not stored, but a winner's row says what it was timed against."""
    if winner is not None:
        winner = brief_entry(winner)
        if winner.incumbent_us is None:
            verdict = "new"
        else:
            verdict = "tie" if winner.config == winner.incumbent else "faster"
        against = {"incumbent_us": winner.incumbent_us, "noise_us": winner.noise_us}
        return {"verdict": verdict, "winner": row_record(winner) | against}
    passed = [trial for trial in trials if trial.status is Status.OK]
    if finalists := [trial for trial in passed if trial.final and trial.latency_us]:
        fastest = min(finalists, key=lambda trial: trial.latency_us or 0.0)
        return {"verdict": "not stored", "winner": trial_to_record(_shortened(run, fastest))}
    return {"verdict": "undecided" if passed else "failed", "winner": None}
