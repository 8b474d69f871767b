"""A study's results as a table, a CSV file and a page of plots."""

import html
import statistics
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from plotly import graph_objects, subplots
from rich.filesize import decimal
from rich.table import Table
from rich.text import Text

from coordinator.dashboard.report import write_csv
from coordinator.status import figures_of
from fedling.files import write_file
from fleet_lab.study.cells import TRAININGS, Cell, Method, Outcome, Result

HEADLINES = "accuracy", "rmse", "auc", "error"
COSTS = {"time_s": "Modelled seconds", "bytes": "Bytes", "energy_j": "Estimated joules"}
COLOURS = dict(zip(TRAININGS, ("#555555", "#e69f00", "#0072b2", "#009e73", "#cc79a7"), strict=True))


@dataclass(frozen=True)
class Row:
    """One outcome for each seed."""

    case: str
    method: Method
    outcomes: dict[int, Outcome]

    def mean(self, figure: str) -> float | None:
        """Of a metric or a cost. A run that diverged has no metrics."""
        found = [
            getattr(each, figure) if figure in COSTS else each.metrics[figure]
            for each in self.outcomes.values()
            if figure in COSTS or figure in each.metrics
        ]
        return statistics.fmean(found) if len(found) == len(self.outcomes) else None


def rows_of(results: Sequence[tuple[Cell, Result | None]]) -> list[Row]:
    found = defaultdict[tuple[str, Method], dict[int, Outcome]](dict)
    for cell, result in results:
        if result is None:
            continue
        for method in cell.methods:
            found[cell.case.name, method][cell.seed] = result.outcomes[method]
    return [Row(case, method, outcomes) for (case, method), outcomes in found.items()]


def table_of(rows: Sequence[Row]) -> Table:
    table, metric = Table("case", "method", box=None, pad_edge=False), _headline(rows)
    for title in (metric, "seconds*", "bytes", "joules*"):
        table.add_column(title, justify="right")
    table.caption = "* modelled and estimated from the boards' profiles"
    for row in rows:
        score, (time_s, size, energy_j) = row.mean(metric), (row.mean(c) or 0 for c in COSTS)
        shown = "diverged" if score is None else figures_of({metric: score}).split()[1]
        cells = (
            row.case,
            row.method,
            shown,
            f"{time_s:,.1f}",
            decimal(int(size)),
            f"{energy_j:,.0f}",
        )
        table.add_row(*map(Text, cells))
    return table


def write_report(rows: Sequence[Row], folder: Path) -> None:
    write_file(folder / "study.html", _page(rows).encode(), mode=0o644)
    write_csv(folder / "study.csv", lambda: _records(rows))


def _headline(rows: Sequence[Row]) -> str:
    known = {name for row in rows for each in row.outcomes.values() for name in each.metrics}
    return next((name for name in HEADLINES if name in known), "score")


def _records(rows: Sequence[Row]) -> Iterator[dict[str, object]]:
    for row in rows:
        for seed, each in row.outcomes.items():
            yield {
                "case": row.case,
                "method": row.method,
                "seed": seed,
                **each.metrics,
                "modelled_time_s": round(each.time_s, 3),
                "bytes": each.bytes,
                "estimated_energy_j": round(each.energy_j, 3),
                "suspects": " ".join(each.suspects),
            }


def _page(rows: Sequence[Row]) -> str:
    metric = _headline(rows)
    titles = {metric: f"Test {metric}", **COSTS}
    figure = subplots.make_subplots(len(titles), subplot_titles=list(titles.values()))
    for place, name in enumerate(titles, 1):
        for method, colour in COLOURS.items():
            own = [row for row in rows if row.method == method]
            bars = graph_objects.Bar(
                x=[html.escape(row.case, quote=False) for row in own],
                y=[row.mean(name) for row in own],
                name=method,
                legendgroup=method,
                showlegend=place == 1,
                marker_color=colour,
            )
            figure.add_trace(bars, place, 1)
        figure.update_yaxes(type="log" if name in COSTS else "linear", row=place)
    figure.update_xaxes(type="category")
    figure.update_layout(title="Means over the seeds", height=1500, template="plotly_white")
    page: str = figure.to_html(config={"displaylogo": False})
    return page
