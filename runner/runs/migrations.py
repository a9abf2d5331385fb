"""Folders of earlier formats, read as if they were today's. No other code knows an earlier format.

A folder is never converted on disk: each file is brought up to date as it is read. A key that was added to the
config needs nothing here, because `schema.with_defaults` supplies it.
"""

from typing import Any

FORMAT = 2
RENAMED_IN_2 = {"runner.training.schedules.cosine": "runner.training.schedulers.cosine"}


def config(values: dict[str, Any], format: int) -> dict[str, Any]:
    """The content of config.yaml."""
    return _config_from_1(values) if format == 1 else values


def state(saved: dict[str, Any], format: int) -> dict[str, dict[str, Any]]:
    """The content of a checkpoint's state.pt. The tensors beside it have kept their names."""
    return _state_from_1(saved) if format == 1 else saved


def _config_from_1(values: dict[str, Any]) -> dict[str, Any]:
    values = _renamed(values)
    # Until format 2, these were names like any other for users' own keys, and `seed` decided the split.
    values["data"] |= {"seed": values["seed"], "shards": None, "predict": None}
    if values["strategy"]["_target_"].startswith("runner.strategies.fsdp."):
        values["strategy"] = {"half": True, "replicated": []} | values["strategy"]
    return values


def _renamed(node: Any) -> Any:
    if isinstance(node, dict):
        return {key: RENAMED_IN_2.get(v, v) if key == "_target_" else _renamed(v) for key, v in node.items()}
    return [_renamed(item) for item in node] if isinstance(node, list) else node


def _state_from_1(saved: dict[str, Any]) -> dict[str, dict[str, Any]]:
    old = saved["progress"]
    kept = ("step", "epoch", "metrics", "evaluated", "best_step", "best_value", "stale")
    return {
        "model": {"/aliases": saved["aliases"]},
        "optimizer": {"/shared": {"state": {}, "param_groups": saved["groups"]}},
        "scheduler": {"state": saved["scheduler"], "steps": old["step"], "epochs": old["epoch"]},
        "scaler": {"scale": old["loss_scale"], "good_steps": old["steps_at_scale"], "count_unit": old["count_unit"]},
        "progress": {name: old[name] for name in kept}
        | {"first_total_steps": old["horizon"], "ends_epoch": old["batch"] == 0},
        "loader": {"epoch": old["epoch"], "index": old["batch"], "position": None, "length": old["samples"]}
        | {"randperm": True},
        "metrics": {"since_log": _prefixed(old["since_log"]), "since_evaluation": _prefixed(old["since_evaluation"])},
        "logger": {"sizes": saved["records"]},
    }


def _prefixed(sums: dict[str, Any]) -> dict[str, Any]:
    return {f"train/{name}": value for name, value in sums.items()}
