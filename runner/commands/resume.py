"""`resume DIR [overrides]`: go on with a run, or with a sweep's unfinished runs."""

from runner.commands.arguments import enter_project, folder_and_rest, take
from runner.config import frozen
from runner.config.compose import Composer
from runner.config.plan import Plan, check_single, make_plan
from runner.errors import Refused
from runner.launch.dispatch import Dispatch
from runner.runs import importer
from runner.runs.folder import Run, is_sweep, shown


def main(arguments: list[str]) -> int:
    root, runs, overrides = folder_and_rest("resume", arguments)
    if runs != [Run(root)] and not is_sweep(root):
        raise Refused(f"{shown(root)} is neither a run nor a sweep. Name one, such as {shown(runs[0].path)}.")
    code = take(overrides, "code") or "snapshot"
    if code not in ("snapshot", "current"):
        raise Refused(f"code must be snapshot or current, but is {code!r}.")
    if take(overrides, "out"):
        raise Refused("a resumed run stays in its folder. For a new run from its checkpoint: python -m runner branch")
    check_single(overrides)
    enter_project(runs[0])
    if code == "snapshot":
        importer.import_from(runs[0].code())  # for `imports`
    composer = Composer() if overrides else None
    plans = [_plan(run, composer, overrides) for run in runs]
    for plan in plans:
        plan.code = "current" if code == "current" else "snapshot"
    dispatch = Dispatch(root, plans[0].config.verbose)
    dispatch.execute(plans)
    return dispatch.close()


def _plan(run: Run, composer: Composer | None, overrides: list[str]) -> Plan:
    if run.about().get("command", "train") != "train":
        raise Refused(f"{shown(run.path)} is from {run.about()['command']}, and has nothing to resume.")
    if composer is None:
        values = run.config()
        return Plan(run.path, values, frozen.load(values), [])
    return make_plan(composer.recompose(run.config(), overrides), run.path, overrides)
