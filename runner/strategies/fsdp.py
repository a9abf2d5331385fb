"""`fully_shard`: parameters, gradients and optimizer state are cut over the ranks, block by block."""

import gc
import glob
import re
import weakref
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from fnmatch import fnmatchcase
from functools import partial
from typing import Any, Literal

import torch
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.distributed.tensor import DTensor

from runner.distributed import devices
from runner.distributed.context import Context
from runner.errors import Refused, Retry
from runner.strategies import blocks, ddp, shards
from runner.strategies.base import (
    LARGE_MODEL,
    Mute,
    Number,
    Parameters,
    Partition,
    Reach,
    Strategy,
    Task,
    local,
    norm,
    versions,
)
from runner.strategies.lockstep import Lockstep

LONE_LAYER_FROM = 250_000  # parameters that make a bare layer worth collectives of its own
MIXED_TYPES = re.compile(r"BFloat16|Half|bfloat16|float16")


class Root(nn.Module):
    """The task as a forward pass. Sharding this, not the model, hands the task the user's plain model."""

    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.model = model

    def forward(self, run: Callable[[], Any]) -> Any:
        returned = run()
        # FSDP finds no tensor in another kind of mapping, and would then leave every shard without a gradient.
        return dict(returned) if isinstance(returned, Mapping) else returned


class WatchedParameter(nn.Parameter):
    """A gathered parameter. Writes through `.data` would leave no trace, and be lost when it is freed."""

    @property  # type: ignore[override]
    def data(self) -> Tensor:
        return self.detach()

    @data.setter
    def data(self, value: Tensor) -> None:
        torch.autograd.graph.increment_version(self)


class FSDP(Strategy):
    def __init__(
        self,
        model: nn.Module,
        context: Context,
        reshard: bool | Literal["auto"],
        meta: bool,
        half: bool,
        whole: list[str],
        replicated: list[str],
    ) -> None:
        if reshard not in (True, False, "auto") or not all(isinstance(each, list) for each in (whole, replicated)):
            raise Refused("strategy.reshard takes true, false or auto; .whole and .replicated take lists.")
        blocks.refuse_sparse_gradients(model)
        self.model, self.context, self.whole, self.replicated = model, context, whole, replicated
        self.half = devices.HALF.get(context.config.precision) if half else None
        self.mesh, self.root, self.units = self.make_mesh(), Root(model), self._units()
        self.muted, self.used = False, set[Tensor]()
        self.wholes: dict[Tensor, Tensor] = {}
        self.loads = [0] * context.size
        for module in model.modules():
            if isinstance(module, nn.RNNBase):
                # cuDNN would move the weights out of the buffer that FSDP gathers into, and never see them change.
                module.flatten_parameters = lambda: None  # type: ignore[method-assign]
                if meta:  # a tensor cannot be given memory while these point at it
                    module._flat_weight_refs = [None for _ in module._flat_weight_refs]
        self.frugal = blocks.size(model.parameters()) >= LARGE_MODEL if reshard == "auto" else reshard
        own_hooks = {key for unit in self.units.values() for hooks in _hooks(unit) for key in hooks}
        devices.keep_freed_host_memory(False)  # sharding frees the copy that the model was built as
        self._shard(self.frugal, meta)
        devices.keep_freed_host_memory(context.device.type != "cpu" or not self.frugal)
        self.lockstep = Lockstep(self.units, context, self._irregular, self._needs_whole_blocks)
        self.hooks = [(hooks, hooks.keys() - own_hooks) for unit in self.units.values() for hooks in _hooks(unit)]
        self._watch_gathered_parameters()

    def make_mesh(self) -> DeviceMesh:
        """Its last dimension shards."""
        return self.context.mesh()

    def forward(self, task: Task, batch: Any) -> Any:
        self.lockstep.begin((task, self.model.training, torch.is_grad_enabled()))
        before = versions(self.watched)
        try:
            output = self.root(partial(task, self.model, batch))
        except (RuntimeError, AssertionError, NotImplementedError, TypeError) as error:
            if "DTensor" in str(error) and self.units:
                raise self._needs_whole_blocks() from error
            self._check_writes(before)
            if self.half and MIXED_TYPES.search(str(error)) and not isinstance(error, Retry):
                raise Retry("The model needs its weights in fp32.", {"strategy.half": False}) from error
            raise
        if isinstance(output.get("loss") if isinstance(output, dict) else output, DTensor):
            raise self._needs_whole_blocks()
        self._check_writes(before)
        self.lockstep.end()
        return output

    def backward(self, loss: Tensor, weight: Number, parameters: Parameters, last: bool) -> None:
        self.muted = not isinstance(weight, Tensor) and weight == 0
        # A pass with nothing to count must still be made, and its gradient may be NaN.
        kept = {p: p.grad for p in parameters.values() if not isinstance(p, DTensor)} if self.muted else {}
        for parameter in kept:
            parameter.grad = None
        is_shared = self.context.collectives_in_backward  # and then a NaN would reach other ranks
        try:
            self.lockstep.tied(Mute.apply(loss) if self.muted and is_shared else loss * weight).backward()
        except RuntimeError as error:
            if self.frugal and "storage of size 0" in str(error):
                reason = "A block returns tensors inside an object, where FSDP misses them: its weights stay gathered."
                raise Retry(reason, {"strategy.reshard": False}) from error
            raise
        for parameter, gradient in kept.items():
            parameter.grad = gradient

    def reduce_gradients(self, parameters: Parameters, count: Number) -> Number:
        """FSDP has summed the shards' gradients already. The others go in one piece with the ledger."""
        every = tuple(parameters.values())
        unused: list[Tensor] = [p for p in every if (p not in self.used if isinstance(p, DTensor) else p.grad is None)]
        self.used.clear()
        ledger = ddp.blank_ledger(every, self.context.device)
        ddp.write_ledger(ledger, count, every, unused)
        by_type = {ledger.dtype: [ledger]}
        for parameter in (each for each in every if not isinstance(each, DTensor)):
            parameter.grad = torch.zeros_like(parameter) if parameter.grad is None else parameter.grad
            by_type.setdefault(parameter.dtype, []).append(parameter.grad)
        with self.context.stopwatch:
            for tensors in by_type.values():
                flat = self.context.all_reduce(torch.cat([tensor.reshape(-1) for tensor in tensors]))
                parts = flat.split([tensor.numel() for tensor in tensors])
                torch._foreach_copy_(tensors, [part.view(t.shape) for part, t in zip(parts, tensors, strict=True)])
        return ddp.read_ledger(ledger, every, unused, self.context.size)

    def gradients(self, parameters: Parameters) -> list[Tensor]:
        return [local(gradient) for gradient in super().gradients(parameters)]

    def grad_norm(self, parameters: Parameters) -> Tensor:
        first = self.mesh.get_local_rank(self.mesh.ndim - 1) == 0  # counts the gradients that all ranks hold
        own = [local(each) for each in super().gradients(parameters) if first or isinstance(each, DTensor)]
        squares = norm(own, self.context.device).square()
        return self.context.all_reduce(squares, self.mesh.get_group(self.mesh.ndim - 1)).sqrt()

    def partition(self, parameters: Parameters, reach: Callable[[], Reach]) -> Partition:
        if self.mesh.size(self.mesh.ndim - 1) == 1 or reach() == "element":
            return shards.Shards(parameters)
        return shards.WholeCopies(parameters, self.context, self.loads if reach() == "tensor" else None)

    @contextmanager
    def unsharded(self, on_host: bool = False) -> Iterator[None]:
        with ExitStack() as stack:
            stack.enter_context(
                shards.on_host(self.model, self.context) if on_host else shards.gathered(self.model, self.wholes)
            )
            for hooks, ours in self.hooks:  # a block that is called now must gather nothing
                stack.callback(hooks.update, before := dict(hooks))
                stack.callback(hooks.clear)
                hooks.clear()
                hooks.update({key: hook for key, hook in before.items() if key not in ours})
            yield

    def reshard(self) -> None:
        for unit in self.sharded:
            unit.reshard()

    def replicas(self) -> dict[str, tuple[int, Tensor]]:
        shard, parameters = self.mesh.get_local_rank(self.mesh.ndim - 1), self.model.named_parameters()
        return {name: (shard if isinstance(each, DTensor) else 0, local(each)) for name, each in parameters}

    def _units(self) -> dict[str, nn.Module]:
        """The blocks to shard alone. The rest of the model is one more unit."""
        wanted, units = self.context.config.blocks, {}
        places = Counter(parameter for _, parameter in self.model.named_parameters(remove_duplicate=False))
        for name, block in blocks.find(self.model, wanted).items():
            inside = Counter(parameter for _, parameter in block.named_parameters(remove_duplicate=False))
            shares_weights = any(places[parameter] > times for parameter, times in inside.items())
            small = wanted == "auto" and not list(block.children()) and blocks.size(inside) < LONE_LAYER_FROM
            if not (shares_weights or small or any(fnmatchcase(name, pattern) for pattern in self.whole)):
                units[name] = block
        return units

    def _stay_whole(self) -> set[nn.Parameter]:
        """FSDP cannot shard a scalar, a complex tensor or a second type.

        Where weights are gathered in half precision, norms and biases keep the fp32 that autocast would give them.
        """
        types = Counter(p.dtype for p in self.model.parameters() if p.requires_grad and p.is_floating_point())
        main = types.most_common(1)[0][0] if types else None
        self.half = self.half if main in (None, torch.float32) else None
        return {
            p
            for name, p in self.model.named_parameters()
            if not (p.ndim > bool(self.half) and p.is_contiguous() and p.is_floating_point())
            or (p.requires_grad and p.dtype != main)
            or p._backward_hooks
            or p._post_accumulate_grad_hooks  # which a shard would not have
            or any(fnmatchcase(name, pattern) for pattern in self.replicated)
        }

    def _shard(self, frugal: bool, meta: bool) -> None:
        whole, names = self._stay_whole(), {id(each): name for name, each in self.model.named_parameters()}
        policy = MixedPrecisionPolicy(self.half, self.half and torch.float32, cast_forward_inputs=False)
        self.sharded: list[Any] = [*self.units.values(), self.root]
        attributes = {name: dict(vars(each)) for name, each in self.model.named_parameters()}
        originals: dict[str, weakref.ref[Tensor]] = {}
        for unit in self.sharded:
            own = [each for each in unit.parameters() if not isinstance(each, DTensor)]
            if meta:
                shards.materialise(own, self.context)
            options: Any = {"mp_policy": policy, "reshard_after_forward": frugal and unit is not self.root}
            shards.configure(fully_shard(unit, mesh=self.mesh, ignored_params=whole, **options), self.context)
            originals |= {names[id(each)]: weakref.ref(each) for each in own if each not in whole}
            own.clear()
        self.model.to(self.context.device)  # what is not sharded
        for name, parameter in self.model.named_parameters():
            if isinstance(parameter, DTensor):
                vars(parameter).update(attributes[name], users_attributes=attributes[name])
        self._check_references(originals)
        for module in self.model.modules() if self.half else ():
            if isinstance(module, nn.Embedding) and module.weight.dtype == torch.float32:
                # As under autocast. A transformer would otherwise add up its whole residual stream in half precision.
                module.register_forward_hook(lambda module, inputs, output: output.float())

    def _check_references(self, originals: dict[str, "weakref.ref[Tensor]"]) -> None:
        """FSDP has replaced these parameters. Code that still holds one would use its first values for ever."""
        for module in self.model.modules():  # such as the weight that weight_norm computes anew in each pass
            vars(module).update({k: v.detach() for k, v in vars(module).items() if isinstance(v, Tensor) and v.grad_fn})
        gc.collect()
        if held := [name for name, reference in originals.items() if reference() is not None]:
            raise self._needs_replicas(held, "keeps a reference of its own to")

    def _needs_replicas(self, names: list[str], doing: str) -> Retry:
        reason = f"The model or the task {doing} {names[0]}, so that must be whole on every rank."
        return Retry(reason, {"strategy.replicated": [*self.replicated, *map(glob.escape, names)]})

    def _watch_gathered_parameters(self) -> None:
        """Only while a unit is gathered can its whole parameters be reached. They are the same objects ever after."""
        sharded = {name: each for name, each in self.model.named_parameters() if isinstance(each, DTensor)}
        self.watched: dict[Tensor, str] = {each: name for name, each in sharded.items()}
        with torch.no_grad():  # FSDP settles its types in the first pass, when a phase may have frozen some parameters
            self.root(lambda: None)
        self.root.reshard()  # type: ignore[operator]
        for unit in self.sharded:
            unit.unshard()
            gathered = {
                name: p for name, p in self.model.named_parameters() if name in sharded and p not in self.watched
            }
            for name, parameter in gathered.items():
                self.watched[parameter] = name
                shards.with_attributes(parameter, sharded[name])
                # In compiled code, `.data` is `.detach()` already.
                if type(parameter) is nn.Parameter and not self.context.config.compile:
                    parameter.__class__ = WatchedParameter
                if parameter.requires_grad:
                    parameter.register_hook(partial(self._on_gradient, sharded[name]))
            shards.send_unused_too(unit, list(gathered.values()))
            unit.reshard()

    def _on_gradient(self, sharded: Tensor, gradient: Tensor | None) -> Tensor | None:
        if gradient is not None and self.muted:
            return torch.zeros_like(gradient)
        if gradient is not None:
            self.used.add(sharded)
        return None

    def _check_writes(self, before: list[int]) -> None:
        pairs = zip(self.watched.values(), before, versions(self.watched), strict=True)
        if written := sorted({name for name, then, now in pairs if then != now}):
            raise self._needs_replicas(written, "writes into")

    def _needs_whole_blocks(self) -> Retry:
        reason = (
            "A block is differentiated in the task, or its parameters are used outside it: none can be sharded alone."
        )
        return Retry(reason, {"strategy.whole": ["*"]})

    def _irregular(self, names: Iterable[str]) -> Retry:
        patterns = {glob.escape(name.rpartition(".")[0]) + ".*" if "." in name else "*" for name in names}
        reason = (
            f"Not every pass calls {' and '.join(sorted(names))} in the same order, so they cannot be sharded alone."
        )
        return Retry(reason, {"strategy.whole": sorted({*self.whole, *patterns})})


class HSDP(FSDP):
    def make_mesh(self) -> DeviceMesh:
        size, nodes = self.context.size, self.context.nodes
        if size % nodes:
            raise Refused(f"strategy=hsdp needs equal nodes, but {size} ranks are on {nodes}. Use strategy=fsdp.")
        return self.context.mesh(replicas=nodes)


def _hooks(module: nn.Module) -> tuple[dict[int, Any], ...]:
    """FSDP has no public way to suspend its hooks."""
    return module._forward_pre_hooks, module._forward_hooks
