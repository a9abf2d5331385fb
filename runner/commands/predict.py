"""`predict DIR to=FILE [overrides]`: a model's output for each sample. `weights=FILE` can stand in for the run."""

from pathlib import Path

from runner.commands import evaluate
from runner.commands.arguments import take
from runner.errors import Refused
from runner.runs.folder import shown

ENDINGS = (".safetensors", ".jsonl", ".csv")


def main(arguments: list[str]) -> int:
    target = Path(take(arguments, "to") or "").expanduser().absolute()
    if target.suffix not in ENDINGS:
        raise Refused(f"predict needs to=FILE, ending in {' or '.join(ENDINGS)}.")
    if target.exists():
        raise Refused(f"to={shown(target)} exists already.")
    plan, snapshot = evaluate.plan_for("predict", arguments, "predictions")
    sets = plan.config.data.sets(plan.config.data.to_predict)
    if len(sets) != 1:
        found = f"there are several: {', '.join(sets)}" if sets else "there is none"
        raise Refused(f"predict needs one dataset, but {found}. Name it: 'data.predict={{_target_: ...}}'")
    plan.about["to"] = str(target)
    target.parent.mkdir(parents=True, exist_ok=True)
    dispatch, result = evaluate.execute(plan, snapshot)
    if result["status"] == "completed":
        if not target.exists():
            raise Refused(f"{shown(plan.folder)} has written {shown(target)} before. Choose another out.")
        print(f"{result['rows']} rows -> {shown(target)}")
    return dispatch.close()
