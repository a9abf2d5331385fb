"""`export DIR`: write a checkpoint's weights as a safetensors file, or as a Hugging Face folder."""

from pathlib import Path
from typing import Any

from runner.checkpoint import folders
from runner.commands.arguments import enter_project, one_run, take
from runner.errors import Refused
from runner.runs import importer
from runner.runs.folder import Run, shown


def main(arguments: list[str]) -> int:
    run, rest = one_run("export", arguments)
    which, to, kind = take(rest, "from"), take(rest, "to"), take(rest, "format") or "safetensors"
    if rest or kind not in ("safetensors", "hf"):
        raise Refused(
            f"export takes from=last|best|STEP, to=FILE and format=safetensors|hf, but not {(*rest, kind)[0]}."
        )
    if kind == "hf" and not to:
        raise Refused("format=hf needs to=FOLDER.")
    checkpoint = folders.choose(run, which)
    # model.safetensors stays the file of the step that result.json names.
    recorded = run.result().get("weights_step")
    own = recorded == checkpoint.step or (recorded is None and which is None and run.result()["status"] != "running")
    target = Path(to).absolute() if to else run.path / f"model{'' if own else f'-step-{checkpoint.step}'}.safetensors"
    if to and target.exists():
        raise Refused(f"to={to} exists already.")
    target.parent.mkdir(parents=True, exist_ok=True)
    from runner.checkpoint import export  # and with it torch, which a refusal need not wait for

    if kind == "hf":
        export.to_hugging_face(checkpoint, _model(run), target)
    else:
        export.to_safetensors(checkpoint, target)
    if own and not to:
        run.update(weights_step=checkpoint.step)
    print(f"step {checkpoint.step} -> {shown(target)}")
    return 0


def _model(run: Run) -> Any:
    from runner.config import frozen, targets

    enter_project(run)
    importer.import_from(run.code())
    config = frozen.load(run.config(), on_node=True)
    frozen.import_modules(config.imports)
    return targets.create("model", config.model)
