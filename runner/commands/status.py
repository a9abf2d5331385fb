"""`status [DIR] [--json]`: runs, their state, progress and metrics."""

import json
import os
from pathlib import Path

from runner import tables
from runner.errors import Refused
from runner.runs import state
from runner.runs.folder import Result, Run, find_runs
from runner.runs.ranking import scores


def main(arguments: list[str]) -> int:
    folders = [argument for argument in arguments if argument != "--json"]
    for folder in folders:
        if not os.path.isdir(folder):
            raise Refused(f"there is no folder {folder}. Usage: python -m runner status [DIR] [--json]")
    runs = [run for folder in folders or ["outputs"] for run in find_runs(Path(folder))]
    results = state.states(runs)
    if "--json" in arguments:
        print(
            json.dumps([{"out": str(run.path)} | result for run, result in zip(runs, results, strict=True)], indent=1)
        )
    elif not runs:
        print(f"no runs in {', '.join(folders or ['outputs'])}")
    else:
        print(tables.table([_row(run, result) for run, result in zip(runs, results, strict=True)]))
        if len(runs) == 1 and results[0]["error"]:
            print(f"\n{results[0]['error']}")
    return 0


def _row(run: Run, result: Result) -> dict[str, object]:
    varied = " ".join(f"{key}={value}" for key, value in run.about().get("varied", {}).items())
    note = (result["error"] or "").partition("\n")[0][:100] or result.get("reason")
    optional = {"job": result.get("job"), "tags": " ".join(result.get("tags", ())), "note": note}
    row = {"run": os.path.relpath(run.path), **({"varied": varied} if varied else {}), "status": result["status"]}
    row["step"] = f"{result['step']}/{result.get('steps') or '?'}"
    return row | scores(result["metrics"]) | {name: value for name, value in optional.items() if value}
