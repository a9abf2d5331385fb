"""Adam's fused kernel, called directly. For a small model, `Optimizer.step` spends most of its time in Python."""

from typing import Any

import torch
from torch.optim import optimizer as base


def step(adam: Any) -> bool:
    """Does what `adam.step()` would. False, with nothing done, where that needs more than the kernel.

    PyTorch has no public name for the kernels, nor for the hooks that a step must call.
    """
    hooks = adam._optimizer_step_pre_hooks, adam._optimizer_step_post_hooks
    if any(hooks) or base._global_optimizer_pre_hooks or base._global_optimizer_post_hooks:
        return False
    source = getattr(getattr(adam.step, "__code__", None), "co_filename", "")
    if "/torch/optim/" not in source:  # someone has wrapped it
        return False
    calls = []
    for group in adam.param_groups:
        tensors = [each for each in group["params"] if each.grad is not None]
        states = [adam.state[each] for each in tensors]
        usual = len({each.dtype for each in tensors}) == 1 and not group["amsgrad"] and type(group["lr"]) is float
        if not usual or not all(states) or any(each.grad.is_sparse for each in tensors):
            return False
        calls.append((group, tensors, states))
    with torch.no_grad():
        for group, tensors, states in calls:
            torch._foreach_add_(steps := [state["step"] for state in states], 1)
            (torch._fused_adamw_ if group["decoupled_weight_decay"] else torch._fused_adam_)(
                tensors,
                [each.grad for each in tensors],
                [state["exp_avg"] for state in states],
                [state["exp_avg_sq"] for state in states],
                [],
                steps,
                amsgrad=False,
                lr=group["lr"],
                beta1=float(group["betas"][0]),
                beta2=float(group["betas"][1]),
                weight_decay=group["weight_decay"],
                eps=group["eps"],
                maximize=group["maximize"],
            )
    return True
