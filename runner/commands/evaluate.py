"""`evaluate DIR [overrides]`: score a run's model, in a folder of its own inside the run's.

`evaluate weights=FILE [overrides]` scores a file with any config.
"""

import os
from pathlib import Path

from runner.checkpoint import folders
from runner.commands.arguments import enter_project, one_run, take
from runner.commands.options import composer_and_overrides
from runner.config import identity
from runner.config.compose import Composer
from runner.config.frozen import Frozen
from runner.config.plan import Plan, check_single, fresh_name, make_plan, single_plan
from runner.errors import Refused
from runner.launch import summary
from runner.launch.dispatch import Dispatch
from runner.runs import importer
from runner.runs.folder import Result, Run


def main(arguments: list[str]) -> int:
    plan, snapshot = plan_for("evaluate", arguments, "evaluations")
    if not (plan.config.data.val or plan.config.data.test):
        raise Refused("there is neither data.val nor data.test to score. Add one: 'data.test={_target_: ...}'")
    dispatch, result = execute(plan, snapshot)
    if result["status"] == "completed":
        scored = f"step {result['step']}" if plan.about.get("checkpoint") else plan.config.weights
        print(f"{scored}  {summary.in_a_line(result['metrics'])}")
    return dispatch.close()


def execute(plan: Plan, snapshot: Path | None) -> tuple[Dispatch, Result]:
    dispatch = Dispatch(plan.folder, plan.config.verbose, summaries=False)
    dispatch.claims.snapshot = snapshot
    dispatch.execute([plan])
    return dispatch, Run(plan.folder).result()


def plan_for(command: str, arguments: list[str], parent: str) -> tuple[Plan, Path | None]:
    """The plan that uses a run's weights or a file's, and the snapshot to use, if not today's code."""
    if any(text.startswith("weights=") for text in arguments) and not os.path.isdir(arguments[0]):
        plan = single_plan(*composer_and_overrides(arguments))
        plan.about["command"] = command
        return plan, None
    run, overrides = one_run(command, arguments)
    which, own = take(overrides, "from"), run.path / "model.safetensors"
    only_the_file = which is None and own.exists() and not folders.listed(run.checkpoints)
    checkpoint = None if only_the_file else str(folders.choose(run, which).path)
    folder = Path(os.path.abspath(take(overrides, "out") or run.path / parent / fresh_name()))
    snapshot = None if take(overrides, "code") == "current" else run.code()
    check_single(overrides)
    enter_project(run)
    if snapshot:
        importer.import_from(snapshot)
    values: Frozen = run.config() | {"weights": str(own) if only_the_file else None, "weights_skip": []}
    plan = make_plan(Composer().recompose(values, overrides), folder, overrides)
    changes = identity.differences(values, plan.frozen)
    for key, line in changes.items():
        if identity.under(key, ("optimizer", "scheduler", "weights", "ema", "hooks", *identity.LENGTH_KEYS)):
            raise Refused(f"{line} has no effect on `{command}` of a run.")
    plan.about |= {"command": command, "checkpoint": checkpoint, "changed": list(changes)}
    return plan, snapshot
