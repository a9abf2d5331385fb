"""`branch DIR from=STEP [overrides]`: a new run that goes on from another's checkpoint, with any key changed."""

import os
from pathlib import Path

from runner.checkpoint import folders
from runner.commands.arguments import enter_project, one_run, take
from runner.config import frozen, identity
from runner.config.compose import Composer
from runner.config.plan import check_single, fresh_name, make_plan
from runner.errors import Refused
from runner.launch.dispatch import Dispatch


def main(arguments: list[str]) -> int:
    run, overrides = one_run("branch", arguments)
    checkpoint, out = folders.choose(run, take(overrides, "from") or "last"), take(overrides, "out")
    folder = Path(os.path.abspath(out or run.path.with_name(f"{run.path.name}-branch-{fresh_name()}")))
    if not out and run.code().parent != run.path.resolve():  # beside a sweep, not among its runs
        folder = run.code().parent.with_name(f"{run.code().parent.name}-{folder.name}")
    check_single(overrides)
    enter_project(run)
    values: frozen.Frozen = run.config() | {"weights": None, "weights_skip": []}
    plan = make_plan(Composer().recompose(values, overrides), folder, overrides)
    if plan.config.weights:
        raise Refused("a branch takes its weights from the checkpoint. For weights=, start a new run.")
    if (plan.config.train.steps or checkpoint.step + 1) <= checkpoint.step:
        raise Refused(
            f"train.steps={plan.config.train.steps}, but the branch begins at step {checkpoint.step}. Raise it."
        )
    plan.about["branched"] = {
        "run": str(run.path),
        "checkpoint": checkpoint.path.name,
        "changed": list(identity.differences(values, plan.frozen)),
        "batch_size": frozen.load(values).train.batch_size,
    }
    dispatch = Dispatch(folder, plan.config.verbose)
    dispatch.claims.prepare = lambda plan: folders.copy_to(checkpoint, folder / "checkpoints")
    dispatch.execute([plan])
    return dispatch.close()
