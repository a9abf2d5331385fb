"""Going on from a checkpoint with changed keys: taking out of its state whatever would undo them."""

from typing import Any

from runner.config import identity, schema
from runner.distributed.context import Context

Saved = dict[str, dict[str, Any]]  # state.pt

SET_BY_SCHEDULERS = {"lr", "initial_lr", "max_lr", "min_lr", "momentum", "max_momentum", "base_momentum", "betas"}
SHAPE_THE_STATE = {"_target_", "match", "ndim", "no_decay", "parameters", "amsgrad", "centered"}


def mark_changed(saved: Saved, changed: list[str]) -> None:
    for name, state in saved.items():
        if "/constants" in state and _under(changed, name):
            state["/changed"] = True


def apply_changes(context: Context, saved: Saved, branched: dict[str, Any]) -> None:
    changed, config = branched["changed"], context.config
    mark_changed(saved, changed)
    del saved["logger"]
    saved["progress"] |= {"best_step": None, "best_value": None, "stale": 0}
    if longer := bool(_under(changed, "train.steps", "train.epochs", "train.batch_size", "data.train", "data.sampler")):
        saved["progress"]["first_total_steps"] = None
    if _under(changed, "data.train", "data.sampler", "data.shards", "data.seed"):
        saved["loader"] |= {"index": 0, "position": None, "length": "any"}
    elif _under(changed, "train.batch_size"):
        index = saved["loader"]["index"] * branched["batch_size"] // config.train.batch_size
        saved["loader"] |= {"index": index, "position": None}
    for name, phase in config.phase_configs().items():
        prefix = schema.phase_prefix(name)
        if _under(changed, "precision"):
            saved.pop(f"{prefix}scaler", None)
        of_optimizer = _leaves(_under(changed, "optimizer", f"{prefix}optimizer", f"{prefix}parameters"))
        of_scheduler = _leaves(_under(changed, "scheduler", f"{prefix}scheduler"))
        schedulers = _under(list(saved), f"{prefix}scheduler")
        # A plateau's rate cannot be worked out from the step, so it stays unless it is set itself.
        on_plateau = any("num_bad_epochs" in (saved[each]["state"] or {}) for each in schedulers)
        replays = bool(of_scheduler or of_optimizer or longer) and not (on_plateau and "_target_" not in of_scheduler)
        for key in _under(list(saved), f"{prefix}optimizer"):
            for group in saved[key]["/shared"].get("param_groups", []):
                for setting in of_optimizer | (SET_BY_SCHEDULERS if replays else set()):
                    group.pop(setting, None)
            if of_optimizer & SHAPE_THE_STATE:
                context.say(f"{key} is of another kind or has other groups, so it starts without its state.")
                del saved[key]
        if replays or of_scheduler or of_optimizer & SHAPE_THE_STATE:
            counts = {"steps": len(phase.steps(saved["progress"]["step"])), "epochs": saved["progress"]["epoch"]}
            counts |= {"epochs": saved[schedulers[0]]["epochs"]} if schedulers else {}
            groups = [f".groups.{label}" for label in phase.optimizer.get("groups") or {}]
            saved |= {f"{prefix}scheduler{each}": {"state": None, **counts} for each in ("", *groups)}


def _under(keys: list[str], *sections: str) -> list[str]:
    return [key for key in keys if identity.under(key, sections)]


def _leaves(keys: list[str]) -> set[str]:
    return {key.rpartition(".")[2] for key in keys}
