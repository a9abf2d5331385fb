"""`python -m runner [overrides]`: one run, a sweep, or one of Hydra's questions about the config."""

import os
import sys
from contextlib import suppress
from pathlib import Path

import hydra
from hydra.core.global_hydra import GlobalHydra
from hydra.types import RunMode

from runner.commands.options import QUESTIONS, parse_options, refuse_options
from runner.config import compose
from runner.config.compose import Composer
from runner.config.plan import check_single, make_plan, output_folder
from runner.errors import Refused


def main(arguments: list[str]) -> int:
    options, rest = parse_options(arguments)
    composer = Composer(options.config_dir, options.config_name)
    if any(option.partition("=")[0] in QUESTIONS for option in rest):
        if "--cfg" in rest or "-c" in rest:  # Hydra knows nothing of the arguments that a node does not inherit
            with suppress(Refused):
                composer.compose(
                    [text for text in options.overrides if "=" in text or text.startswith("~")], sweep=True
                )
        dropped = ["data.val=null" if key == "data.val" else f"~{key}" for key in composer.dropped]
        last = max(
            (number + 1 for number, text in enumerate(arguments) if text in options.overrides and "=" in text),
            default=0,
        )
        return _ask_hydra([*arguments[:last], *dropped, *arguments[last:]], composer.primary)
    if "--help" in rest:
        return _help(composer)
    refuse_options(rest)

    from runner.launch.dispatch import Dispatch

    overrides = options.overrides
    several = any(override.is_sweep_override() for override in compose.parse(overrides))
    composed = composer.compose(overrides, sweep=options.multirun or several)
    if options.multirun or composed.hydra.mode == RunMode.MULTIRUN:
        from runner.launch.sweep import sweep

        return sweep(composer, composed)
    check_single(overrides)
    plan = make_plan(composed, output_folder(composed, sweep=False), overrides)
    if "sweep.halving" in plan.typed and plan.config.sweep.halving:
        raise Refused("sweep.halving compares the runs of a sweep. Add -m, and values to sweep over.")
    dispatch = Dispatch(plan.folder, plan.config.verbose)
    dispatch.execute([plan])
    return dispatch.close()


def _help(composer: Composer) -> int:
    groups = sorted(set(composer.groups) - {"hydra", "__pycache__"})
    options = {group: composer.loader.get_group_options(group) for group in groups}
    lines = (
        f"  {group:<28}{', '.join(each for each in options[group] if not each.startswith('runner_'))}"
        for group in groups
    )
    text = Path(__file__).parents[1].joinpath("help.txt").read_text(encoding="utf-8")
    print(text.replace("{groups}", "\n".join(lines)), end="")
    return 0


def _ask_hydra(arguments: list[str], primary: str) -> int:
    GlobalHydra.instance().clear()
    sys.argv = ["runner", *arguments, f"--config-name={primary}", "--config-path=conf"]
    os.environ["HYDRA_MAIN_MODULE"] = "runner.cli"  # where config_path starts from
    try:
        hydra.main(config_path="conf", config_name="config", **compose.VERSION_BASE)(lambda config: None)()
    except SystemExit as exit:
        return 2 if exit.code else 0
    return 0
