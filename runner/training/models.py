"""Building the user's model, and putting it into the state that training expects."""

from collections.abc import Callable
from typing import Any

from torch import Tensor, nn

from runner.config import targets
from runner.data import trees
from runner.data.seeding import seed_all
from runner.distributed import devices
from runner.distributed.context import Context
from runner.distributed.devices import HALF
from runner.errors import Refused


def build(context: Context, needs_values: bool, first_pass: Callable[[nn.Module], None]) -> nn.Module:
    """`needs_values` is false where a file is about to supply all of them."""
    config = context.config
    model = _create(context, meta=bool(config.strategy.get("meta")) and (context.rank > 0 or not needs_values))
    if not isinstance(model, nn.Module):
        raise Refused(f"model: {config.model['_target_']} gives a {type(model).__name__}, not an nn.Module.")
    if any(map(nn.parameter.is_lazy, model.parameters())):
        first_pass(model)
    prepare(model, config.precision)
    if config.sync_batchnorm:
        model = nn.SyncBatchNorm.convert_sync_batchnorm(model)
    context.collectives_in_backward |= any(isinstance(module, nn.SyncBatchNorm) for module in model.modules())
    return model


def _create(context: Context, meta: bool) -> Any:
    seed_all(context.config.seed, devices.generators(context.device))
    if not meta:
        return targets.create("model", context.config.model)
    try:
        with nn.modules.module.register_module_parameter_registration_hook(_without_memory):
            return targets.create("model", context.config.model)
    except Exception as error:  # it reads its weights or asks for their device; any other fault comes again below
        print(f"The model cannot be built on the meta device, so this rank builds it in memory: {error}")
    return _create(context, meta=False)


def prepare(root: nn.Module, precision: str) -> None:
    """Pretrained parts arrive in evaluation mode, and often in half precision, where small updates round to nothing."""
    resting = _resting(root) if root.training else []
    root.train()
    for module in resting:
        module.eval()
    if not any(each.requires_grad and each.dtype in HALF.values() for each in root.parameters()):
        return
    mixed = precision in ("bf16", "fp16")  # autocast then brings frozen weights and fp32 inputs together
    for module in root.modules():
        own = list(module.parameters(recurse=False))
        if not mixed or any(each.requires_grad for each in own):
            for tensor in (*own, *module.buffers(recurse=False)):
                tensor.data = _widened(tensor.data)
        if not mixed and (own or module is root):
            module.register_forward_pre_hook(lambda _, *inputs: trees.map_tensors(_widened, inputs), with_kwargs=True)


def _resting(module: nn.Module) -> list[nn.Module]:
    """The outermost parts that are in evaluation mode and have nothing to train, like a frozen backbone."""
    if not module.training and not any(each.requires_grad for each in module.parameters()):
        return [module]
    # Inside a pretrained part that is trained, a dropout has no parameters of its own, and must wake too.
    return [
        each for child in module.children() if module.training or list(child.parameters()) for each in _resting(child)
    ]


def _widened(tensor: Tensor) -> Tensor:
    return tensor.float() if tensor.dtype in HALF.values() else tensor


def _without_memory(module: nn.Module, name: str, parameter: nn.Parameter) -> Any:
    """Buffers stay real: nothing else could recompute those that are not saved."""
    return parameter if parameter.is_meta else nn.Parameter(parameter.to("meta"), parameter.requires_grad)
