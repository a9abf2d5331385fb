"""`report DIR... [over=KEY,...]`: report.html and report.csv, with the means over runs that differ only in `over`."""

import csv
import html
import io
import json
import os
from pathlib import Path
from typing import Any

from runner.commands.arguments import take
from runner.config import identity, masking
from runner.config.frozen import flatten
from runner.config.schema import LOGGING, free_keys
from runner.config.typed import as_number
from runner.errors import Refused
from runner.runs import state
from runner.runs.folder import Result, Run, find_runs, shown, write_text
from runner.runs.ranking import Group, ranked, scores
from runner.tables import cell, csv_cell

MOST_CURVES, MOST_POINTS, MOST_PLOTS = 10, 200, 8


def main(arguments: list[str]) -> int:
    over = (take(arguments, "over") or "seed").strip("[]").split(",")
    for folder in arguments or [""]:
        if not os.path.isdir(folder):
            raise Refused(f"report needs folders that hold runs, but got {folder!r}: python -m runner report DIR...")
    runs = [
        run
        for run in dict.fromkeys(r for folder in arguments for r in find_runs(Path(folder)))
        if "command" not in run.about()
    ]
    if not runs:
        raise Refused(f"there is no run in {', '.join(arguments)}.")
    results = state.states(runs)
    groups, objective = ranked(runs, results, _settings(runs, over)), results[0].get("objective", "")
    root, rows = Path(os.path.abspath(arguments[0])), [_row(group) for group in groups]
    columns = list(dict.fromkeys(name for row in rows for name in row))
    csv.writer(text := io.StringIO()).writerows(
        map(csv_cell, line) for line in [columns, *([as_text(row.get(name)) for name in columns] for row in rows)]
    )
    write_text(root / "report.csv", text.getvalue())
    parts = {
        "title": html.escape(root.name),
        "about": html.escape(
            f"{len(runs)} runs; means and deviations over {', '.join(over)}. "
            f"The settings that got furthest come first, and among them the best {objective}."
        ),
        "settings": _table(rows),
        "curves": _curves(groups[:MOST_CURVES], objective),
        "keys": "".join(_against(key, groups, objective) for key in list(groups[0].settings)[:MOST_PLOTS]),
        "runs": _table([_run_row(run, result, group, root) for group in groups for run, result in group.members]),
    }
    page = Path(__file__).with_name("report.html").read_text(encoding="utf-8").split("@@")
    write_text(
        root / "report.html", "".join(parts[piece] if number % 2 else piece for number, piece in enumerate(page))
    )
    print(f"{len(runs)} runs in {len(groups)} groups -> {shown(root / 'report.html')}, {shown(root / 'report.csv')}")
    return 0


def as_text(value: Any) -> Any:
    return json.dumps(value) if isinstance(value, list | dict | bool) else value


def _settings(runs: list[Run], over: list[str]) -> list[dict[str, Any]]:
    """For each run, the keys that tell its group from the others: those of its sweep, or else of its config."""
    varied = [run.about().get("varied") for run in runs]
    if all(varied) and len({run.code().parent for run in runs}) == 1:
        configs = [{key: as_number(value) for key, value in (each or {}).items()} for each in varied]
        follows_over = set()
    else:
        configs = [flatten(masking.masked(run.config())) for run in runs]
        first: dict[str, dict[str, Any]] = {}
        follows_over = set(
            free_keys(LOGGING)
        )  # and keys that refer to `over`, which differ among runs that are otherwise one
        for run, each, config in zip(runs, varied, configs, strict=True):
            label = repr((run.code().parent, {key: value for key, value in (each or {}).items() if key not in over}))
            follows_over |= {key for key in config if first.setdefault(label, config).get(key) != config[key]}
    known = {key for config in configs for key in config}
    for key in set(over) - {"seed"}:
        if not any(identity.under(name, (key,)) for name in known):
            raise Refused(f"over={key}: the runs have no such key. There are: {', '.join(sorted(known)[:12])}.")
    keys = [
        key
        for key in dict.fromkeys(k for config in configs for k in config)
        if not identity.under(key, (*over, *follows_over))
    ]
    differing = [key for key in keys if len({repr(config.get(key)) for config in configs}) > 1]
    return [{key: config.get(key) for key in differing} for config in configs]


def _row(group: Group) -> dict[str, Any]:
    spreads = {
        f"{name} {kind}": value
        for name, pair in group.spreads.items()
        for kind, value in zip(("mean", "std"), pair, strict=True)
    }
    return group.settings | {"runs": len(group.counted), "status": group.status, "step": group.step} | spreads


def _run_row(run: Run, result: Result, group: Group, root: Path) -> dict[str, Any]:
    varied = {key: as_number(value) for key, value in run.about().get("varied", {}).items()} | group.settings
    row = {"run": os.path.relpath(run.path, root), **varied, "status": result["status"], "step": result["step"]}
    optional = {"tags": " ".join(result.get("tags", ())), "error": (result["error"] or "").partition("\n")[0][:300]}
    return row | scores(result["metrics"]) | {name: value for name, value in optional.items() if value}


def _table(rows: list[dict[str, Any]]) -> str:
    columns = list(dict.fromkeys(name for row in rows for name in row))

    def td(value: Any) -> str:
        number = f' data-number="{value!r}"' if type(value) in (int, float) else ""
        return f"<td{number}>{html.escape('' if value is None else cell(as_text(value)))}</td>"

    head = "".join(f"<th>{html.escape(name)}</th>" for name in columns)
    body = "".join(f"<tr>{''.join(td(row.get(name)) for name in columns)}</tr>" for row in rows)
    return f"<table><thead><tr>{head}</tr></thead><tbody>{body}</tbody></table>"


def _curves(groups: list[Group], objective: str) -> str:
    import numpy

    series: dict[str, list[dict[int, list[float]]]] = {}  # by metric and group: the runs' values at each step
    for number, group in enumerate(groups):
        for run, result in group.members:
            for step, metrics in _logged(run, result).items():
                for name, value in metrics.items():
                    if value is not None and name in group.spreads:
                        series.setdefault(name, [{} for _ in groups])[number].setdefault(step, []).append(value)
    plots = []
    for name in sorted(series, key=lambda name: name != objective)[:MOST_PLOTS]:
        axes = _axes(xlabel="step", title=name)
        for number, by_step in enumerate(series[name]):
            steps = sorted(by_step)[::-1][:: -(-len(by_step) // MOST_POINTS) or 1]
            means = numpy.array([numpy.mean(by_step[step]) for step in steps])
            spreads = numpy.array([numpy.std(by_step[step], ddof=1) if len(by_step[step]) > 1 else 0 for step in steps])
            axes.plot(steps, means, color=f"C{number}", marker="." if len(steps) < 30 else "")
            axes.fill_between(steps, means - spreads, means + spreads, color=f"C{number}", alpha=0.2, linewidth=0)
        plots.append(_svg(axes))
    from matplotlib.colors import to_hex

    legend = "".join(
        f'<li><b style="color:{to_hex(f"C{n}")}">■</b> {html.escape(_label(group))}</li>'
        for n, group in enumerate(groups)
    )
    return f"<ul>{legend}</ul>{''.join(plots)}"


def _logged(run: Run, result: Result) -> dict[int, dict[str, Any]]:
    """By step. The scores that a run was pruned for are in its result alone."""
    last = {name: value for name, value in result["metrics"].items() if name.startswith("val/")}
    logged = {result["step"]: last} if result["status"] in ("pruned", "paused") else {}
    for file in run.path.glob("metrics.jsonl"):
        for line in map(json.loads, file.read_text().split("\n")[:-1]):
            logged.setdefault(line["step"], {}).update(line)
    return logged


def _label(group: Group) -> str:
    return " ".join(f"{key}={value}" for key, value in group.settings.items()) or "all"


def _against(key: str, groups: list[Group], objective: str) -> str:
    groups = [group for group in groups if objective in group.spreads]
    if not groups:
        return ""
    values = [group.settings[key] for group in groups]
    numbers = all(type(value) in (int, float) for value in values)
    kinds: dict[bool, list[tuple[Any, float, float]]] = {}
    for group, value in zip(groups, values, strict=True):
        mean, spread = group.spreads[objective]
        kinds.setdefault("completed" in group.status, []).append(
            (value if numbers else str(value)[:24], mean, spread or 0)
        )
    axes = _axes(xlabel=key, title=objective)
    for completed, points in kinds.items():
        look = {"label": "completed"} if completed else {"label": "not completed", "color": "gray"}
        axes.errorbar(*zip(*points, strict=True), fmt="o", markersize=4, alpha=0.7, **look)
    if False in kinds:
        axes.legend(loc="upper right")
    if numbers and min(values) > 0 and max(values) >= 30 * min(values):
        axes.set_xscale("log")
        axes.xaxis.set_major_formatter("{x:g}")
    return _svg(axes)


def _axes(**labels: Any) -> Any:
    import matplotlib
    from matplotlib.figure import Figure

    matplotlib.rcParams.update(
        {"text.parse_math": False, "svg.fonttype": "none", "axes.spines.top": False, "axes.spines.right": False}
    )
    return Figure(figsize=(4.6, 3.1)).add_axes((0.15, 0.17, 0.8, 0.72), **labels)


def _svg(axes: Any) -> str:
    axes.figure.savefig(
        text := io.StringIO(), format="svg", metadata=dict.fromkeys(("Creator", "Date", "Format", "Type"))
    )
    return "<svg" + text.getvalue().partition("<svg")[2]
