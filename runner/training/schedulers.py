"""Learning rate schedules. They advance by optimizer steps, so the rate at a step is the same on any topology."""

import math
import warnings
from typing import Any

from torch.optim import Optimizer
from torch.optim.lr_scheduler import LambdaLR, ReduceLROnPlateau

from runner.config import targets
from runner.config.schema import Config, Node
from runner.errors import Failure, Refused

LENGTH_ARGUMENTS = ("total_steps", "num_training_steps")
OTHER_WAYS_TO_GIVE_IT = ("epochs", "num_stable_steps")

warnings.filterwarnings("ignore", "Detected call of `lr_scheduler.step")  # after a step that fp16 skipped


def cosine(optimizer: Optimizer, total_steps: int, warmup_steps: int | None, final_ratio: float) -> LambdaLR:
    """A linear rise, then half a cosine down to `final_ratio`, where the rate stays if the run is extended."""
    warmup = total_steps // 20 if warmup_steps is None else warmup_steps

    def factor(step: int) -> float:
        if step < warmup:
            return (step + 1) / warmup
        progress = min(1.0, (step - warmup) / max(1, total_steps - warmup))
        return final_ratio + (1 - final_ratio) * (1 + math.cos(math.pi * progress)) / 2

    return LambdaLR(optimizer, factor)


class Scheduler:
    def __init__(
        self, key: str, node: Node, optimizer: Optimizer, config: Config, steps: int | None, epochs: int | None
    ) -> None:
        """`steps` and `epochs` are the length that its phase had when the run began."""
        node = dict(node)
        self.key, self.config, self.optimizer = key, config, optimizer
        self.each_epoch = node.pop("interval", "step") == "epoch"
        self.monitor = node.pop("monitor", None)
        self.first_length = epochs if self.each_epoch else steps
        self.inner, self.end = self._build(key, node, self.first_length)
        self.on_plateau = isinstance(self.inner, ReduceLROnPlateau)
        self.steps = self.epochs = 0
        if self.monitor and not self.on_plateau:
            raise Refused(f"{key}.monitor is for ReduceLROnPlateau and its subclasses, not for {node['_target_']}.")

    def after_step(self) -> None:
        self.steps += 1
        if not self.each_epoch:
            self._advance(self.steps)

    def after_epoch(self) -> None:
        self.epochs += 1
        if self.each_epoch:
            self._advance(self.epochs)

    def after_evaluation(self, reported: dict[str, Any]) -> None:
        if self.monitor and self.monitor not in reported and not self.inner.last_epoch:
            raise Failure(f"{self.key}.monitor={self.monitor} is never reported. There are: {', '.join(reported)}.")
        if self.on_plateau and (value := reported.get(self.monitor or self.config.objective)) is not None:
            self.inner.step(value)

    def state_dict(self) -> dict[str, Any]:
        state = self.inner.state_dict() if hasattr(self.inner, "load_state_dict") else None
        return {"state": state, "steps": self.steps, "epochs": self.epochs}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Without a state of its own, it is stepped up to where the run is."""
        self.steps, self.epochs = state["steps"], state["epochs"]
        if state["state"] is not None:
            self.inner.load_state_dict(state["state"])
            return
        for count in range(self.epochs if self.each_epoch else self.steps):
            self._advance(count + 1)

    def _advance(self, count: int) -> None:
        # In an extended run, a schedule that has come to its end would raise an error or climb again.
        if not self.on_plateau and count < max(self.end, self.first_length or 0):
            self.inner.step()

    def _build(self, key: str, node: Node, length: int | None) -> tuple[Any, float]:
        """The scheduler, and the number of its steps after which it has no sensible rate."""
        parts = {name: value for name, value in node.items() if _are_schedulers(f"{key}.{name}", value)}
        bound = targets.factory(key, {name: value for name, value in node.items() if name not in parts})
        given, end = dict[str, Any](), math.inf
        for name, value in parts.items():
            nodes = value if isinstance(value, list) else [value]
            starts = [0, *bound.keywords.get("milestones", [0] * len(nodes))][: len(nodes)]
            stops = [*starts[1:], length] if "milestones" in node else [length] * len(nodes)
            spans = zip(nodes, starts, stops, strict=False)
            built = [self._build(f"{key}.{name}", each, stop and stop - start) for each, start, stop in spans]
            given[name] = [each for each, _ in built] if isinstance(value, list) else built[0][0]
            end = starts[-1] + built[-1][1] if "milestones" in node else min(each for _, each in built)
        for name in LENGTH_ARGUMENTS:
            if targets.accepts(bound, name) and not node.keys() & OTHER_WAYS_TO_GIVE_IT:
                if length is None:
                    raise Refused(f"{key} needs the run's length, which a stream does not tell. Set train.steps.")
                given[name] = length
        if isinstance(bound.func, type) and issubclass(bound.func, ReduceLROnPlateau):
            self._give_mode(key, bound)
        inner = (
            targets.call(key, bound, **given, optimizer=self.optimizer) if targets.accepts(bound, "optimizer") else None
        )
        inner = inner or targets.call(key, bound, self.optimizer, **given)
        ends = [
            getattr(inner, "total_steps", None),
            getattr(inner, "T_max", None),
            (bound.keywords | given).get("num_training_steps"),
        ]
        return inner, next(filter(None, ends), end)

    def _give_mode(self, key: str, bound: Any) -> None:
        config, name = self.config, self.monitor or self.config.objective
        if name == config.objective and bound.keywords.get("mode", config.objective_mode) != config.objective_mode:
            raise Refused(f"{key}.mode={bound.keywords['mode']} contradicts objective_mode={config.objective_mode}.")
        if name != config.objective and "mode" not in bound.keywords and not name.endswith("loss"):
            raise Refused(f"{key}.monitor={name} needs {key}.mode=max or {key}.mode=min.")
        if targets.accepts(bound, "mode", through_keywords=True):
            bound.keywords["mode"] = config.objective_mode if name == config.objective else "min"


def _are_schedulers(key: str, value: Any) -> bool:
    nodes = value if isinstance(value, list) and value else [value]
    is_node = all(isinstance(each, dict) and "_target_" in each for each in nodes)
    return is_node and all(targets.accepts(targets.factory(key, _own_arguments(each)), "optimizer") for each in nodes)


def _own_arguments(node: Node) -> Node:
    return {name: value for name, value in node.items() if "_target_" not in repr(value)}
