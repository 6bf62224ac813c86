"""A benchmark's report as a picture."""

from pathlib import Path

from matplotlib.figure import Figure

from moetune.bench.contest import OURS
from moetune.bench.report import Report, Row


def save_plot(report: Report, path: Path) -> None:
    """One group of bars per case, relative to our time, as cases differ a hundredfold."""
    names, rows = report.contenders, report.rows
    figure = Figure(figsize=(10, 1.5 + len(rows) * (0.15 + 0.17 * len(names))), layout="tight")
    axes = figure.subplots()
    height = 0.85 / len(names)
    for index, name in enumerate(names):
        ran = [(y, row) for y, row in enumerate(rows) if name in row.outcome.latency_us]
        bars = axes.barh(
            [y + (index - (len(names) - 1) / 2) * height for y, _ in ran],
            [row.speedup.get(name, 1.0) for _, row in ran],
            height,
            label=name,
        )
        labels = [f"{row.outcome.latency_us[name]:.1f} us" for _, row in ran]
        axes.bar_label(bars, labels, padding=2, fontsize=7)
    floors = {y: r.floor_us / r.outcome.latency_us[OURS] for y, r in enumerate(rows) if r.floor_us}
    if floors:
        tops, bottoms = ([y + step for y in floors] for step in (-0.45, 0.45))
        axes.vlines(list(floors.values()), tops, bottoms, "black", label="floor")
    varying = [key for key in rows[0].case if len({row.case[key] for row in rows}) > 1]
    shared = _named(rows[0], [key for key in rows[0].case if key not in varying])
    axes.set_yticks(range(len(rows)), [_named(row, varying) for row in rows], fontsize=8)
    axes.set_ylim(len(rows) - 0.5, -0.5)
    axes.margins(x=0.12)
    axes.set_xlabel(f"time relative to {OURS} (shorter is faster)")
    axes.set_title(f"moetune bench {report.benchmark} on {report.card.device.name}\n{shared}")
    axes.legend(fontsize=8, loc="upper left", bbox_to_anchor=(1, 1))
    figure.savefig(path, dpi=130)


def _named(row: Row, keys: list[str]) -> str:
    return " ".join(f"{key}={row.case[key]}" for key in keys)
