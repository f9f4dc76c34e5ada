"""`--plot`: loss, grad norm and loss scale on one step axis, with what the rules found marked on it."""

from __future__ import annotations

import math
from typing import Any, Sequence

from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from .diagnosis import Diagnosis
from .records import ABSENT, Run
from .report import headline, onset
from .rules.judge import Judgement
from .rules.nonfinite import bad_loss, bad_norm
from .rules.trouble import BROKEN

MOST_POINTS = 4000
BLUE, GREY, RED, AMBER, GREEN = "#1f62a8", "#9a9a9a", "#c62f2f", "#d98a00", "#2b8a4b"
PALE = {RED: "#f9eaea", AMBER: "#fbf3e5"}  # opaque, since some SVG viewers ignore transparency
PANELS = (("loss", "loss"), ("norm", "grad norm"), ("scale", "loss scale"))


def draw(diagnosis: Diagnosis, answer: dict[str, Any], path: str) -> None:
    """Draws numbers and our own words only: no text from the log reaches the picture."""
    figure = Figure(figsize=(9, 6), layout="constrained")
    axes = dict(zip(dict(PANELS), figure.subplots(3, sharex=True)))
    unit = _unit(diagnosis.runs)
    for number, (run, judgement) in enumerate(zip(diagnosis.runs, diagnosis.judgements)):
        colour = BLUE if run is diagnosis.run else GREY
        steps = _steps(run, unit, diagnosis.runs)
        _curves(axes, run, judgement, steps, colour)
        if not steps:
            continue
        _marks(axes, run, judgement, steps, run is diagnosis.run)
        for panel in axes.values() if number else ():
            panel.axvline(steps[0], color="black", linestyle=":", linewidth=1, label="restart")
        for saved in diagnosis.checkpoints:
            if any(event.place == saved.place for event in run.of_kind("checkpoint")):
                at = (
                    saved.step
                    if unit == "step" and saved.step
                    else steps[max(0, run.index_at(saved.place) - 1)]
                )
                label, tint = ("checkpoint", GREEN) if saved.trusted else ("checkpoint not to trust", RED)
                _ticks(axes["loss"], [at], 0.95, "v", tint, label)

    for name, title in PANELS:
        _finish(axes[name], title, logarithmic=name == "scale")
    heights = [height if len(panel.get_yticks()) else 0.8 for height, panel in zip((3, 2, 2), axes.values())]
    axes["loss"].get_gridspec().set_height_ratios(heights)
    axes["scale"].set_xlabel(unit)
    axes["scale"].xaxis.set_major_locator(MaxNLocator(integer=unit != "epoch"))
    axes["scale"].ticklabel_format(axis="x", style="plain", useOffset=False)
    where = onset(answer)
    if where and diagnosis.judgement.troubles[1:]:
        where += ", after the loss had diverged"
    figure.suptitle(headline(answer) + (f"\nThe trouble begins {where}." if where else ""), fontsize=11)
    legend = {
        label: handle for panel in axes.values() for handle, label in zip(*panel.get_legend_handles_labels())
    }
    if legend:
        figure.legend(legend.values(), legend, loc="outside lower center", ncols=4, frameon=False, fontsize=9)
    figure.savefig(path, dpi=110)


def _unit(runs: list[Run]) -> str:
    """What the axis counts: steps where they run on from the start, else epochs, else records."""
    if not any(map(len, runs)):
        return "overflow message"
    steps = [run.records.step for run in runs if len(run)]
    if all(min(column) >= 0 and list(column) == sorted(column) for column in steps):
        return "step"
    return "epoch" if all(min(run.records.epoch, default=0) >= 0 for run in runs) else "record"


def _steps(run: Run, unit: str, runs: list[Run]) -> Sequence[float]:
    records = run.records
    if unit == "step":
        return records.step
    if unit == "epoch":
        length = max(max(other.records.step, default=0) for other in runs) + run.interval
        return [epoch + max(step, 0) / max(length, 1) for epoch, step in zip(records.epoch, records.step)]
    return range(1, len(run) + 1)


def _curves(
    axes: dict[str, Any], run: Run, judgement: Judgement, steps: Sequence[float], colour: str
) -> None:
    label = "earlier run" if colour == GREY else None
    for name, panel in axes.items():
        values = list(getattr(run.records, name)) if name != "loss" or run.has_loss else []
        at = steps
        if name == "scale" and max(values, default=ABSENT) == ABSENT:  # known from the messages alone
            told = [skip for skip in judgement.skips if skip.scale]
            values = [skip.scale for skip in told]
            at = [_near(run, steps, skip.place) for skip in told] if steps else range(1, len(told) + 1)
        usable = [
            value if (name == "loss" or value >= 0) and _drawable(value) else math.nan for value in values
        ]
        if name == "loss":
            usable = [math.nan if bad_loss(run, row) else value for row, value in enumerate(usable)]
        if not all(map(math.isnan, usable)):
            rows = _thinned(usable)
            style = {"drawstyle": "steps-post"} if name == "scale" else {}
            marker = "." if len(rows) < 60 else None
            xs, ys = [at[row] for row in rows], [usable[row] for row in rows]
            panel.plot(xs, ys, color=colour, linewidth=1.1, marker=marker, label=label, gid="curve", **style)


def _drawable(value: float) -> bool:
    """Near the ends of the float range, an axis has no room for its margins."""
    return value == 0 or 1e-100 < abs(value) < 1e100


def _thinned(values: list[float]) -> Sequence[int]:
    """The rows of the lowest and highest value in each stretch, so that no spike is lost."""
    width = len(values) * 2 // MOST_POINTS
    if width < 3:
        return range(len(values))
    rows: list[int] = []
    for start in range(0, len(values), width):
        stretch = [row for row in range(start, min(start + width, len(values))) if values[row] == values[row]]
        rows += sorted({pick(stretch or [start], key=values.__getitem__) for pick in (min, max)})
    return rows


def _marks(axes: dict[str, Any], run: Run, judgement: Judgement, steps: Sequence[float], last: bool) -> None:
    for name, is_bad in (("loss", bad_loss), ("norm", bad_norm)):
        bad = [steps[row] for row in range(len(run)) if is_bad(run, row)]
        _ticks(axes[name], bad, 0.06, "x", RED if last else GREY, "NaN, inf or missing" if last else None)
    skipped = [_near(run, steps, skip.place) for skip in judgement.skips]
    _ticks(axes["scale"], skipped, 0.06, "|", AMBER, "overflow or skipped step")
    if judgement.troubles and last:
        broken = judgement.verdict in BROKEN
        first = min(judgement.troubles[-1].row, len(run) - 1)
        tint, label = (RED, "bad span") if broken else (AMBER, "too early to tell")
        for panel in axes.values():
            panel.axvline(steps[first], color=tint, linewidth=1)
            panel.axvspan(steps[first], steps[-1], color=PALE[tint], zorder=0, linewidth=0, label=label)


def _near(run: Run, steps: Sequence[float], place: int) -> float:
    return steps[min(run.index_at(place), len(run) - 1)]


def _ticks(
    panel: Any, steps: list[float], height: float, marker: str, colour: str, label: str | None
) -> None:
    """Marks along the top or bottom of a panel, whatever its range."""
    shown = steps[:: len(steps) // MOST_POINTS + 1]
    if shown:
        along = panel.get_xaxis_transform()
        panel.plot(
            shown, [height] * len(shown), marker, color=colour, markersize=5, transform=along, label=label
        )


def _finish(panel: Any, title: str, logarithmic: bool) -> None:
    curves = [line for line in panel.lines if line.get_gid() == "curve"]
    values = [value for line in curves for value in line.get_ydata() if value == value]
    if not values:
        why = "never finite" if any(line.get_marker() == "x" for line in panel.lines) else "not in the log"
        panel.text(0.5, 0.5, why, color=GREY, ha="center", transform=panel.transAxes)
        panel.set_yticks([])
    elif min(values) > 0 and max(values) > min(values) * (1 if logarithmic else 30):
        panel.set_yscale("log", base=2 if logarithmic else 10)
    panel.margins(y=0.15)
    panel.set_ylabel(title)
    panel.grid(color="#e4e4e4")
    panel.spines[["top", "right"]].set_visible(False)
