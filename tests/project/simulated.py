"""A second kind of device, named sim, for machines without a GPU. As one of `imports`, it stands in for one.

Its tensors lie in host memory, and each operation is forwarded to the CPU's. It raises when an operation mixes
devices, and notes in waits.log each time that the host would wait for the device. It has no streams and no NCCL.
"""

import sys
import traceback

from runner.launch import machine

machine.visible_gpus = lambda: ["0"]


def install():
    import torch
    from torch.utils import _pytree, backend_registration

    import runner

    aten, memory = torch.ops.aten, []  # which is never freed
    on_cpu = torch._C.DispatchKeySet(torch._C.DispatchKey.CPU)
    waiting = ("_local_scalar_dense", "nonzero", "equal", "masked_select", "_unique2")
    may_mix = ("copy_", "_copy_from", "_to_copy", "index", "index_put_", "_index_put_impl_", "_foreach_copy_")

    class Module(backend_registration._DummyBackendModule):
        Stream, Event = torch.cpu.Stream, torch.cpu.Event

        def __getattr__(self, name):
            if name in ("current_stream", "stream", "set_device", "synchronize"):
                return getattr(torch.cpu, name)
            raise AttributeError(name)

        def get_amp_supported_dtype(self):
            return [torch.float16, torch.bfloat16]

    backend_registration._setup_privateuseone_for_python_backend("sim", Module())

    def over(blank, tensor):
        """`blank`, made to show the memory of `tensor` as that does."""
        storage = tensor.untyped_storage()
        same = torch._C._construct_storage_from_data_pointer(
            storage.data_ptr(), blank.untyped_storage().device, storage.nbytes()
        )
        aten.set_.source_Storage_storage_offset.redispatch(
            on_cpu, blank, same, tensor.storage_offset(), tensor.shape, tensor.stride()
        )
        return blank

    def is_sim(value):
        return isinstance(value, torch.Tensor) and value.device.type == "sim"

    def to_host(value):
        if isinstance(value, torch.device) and value.type == "sim":
            return torch.device("cpu")
        return over(torch.empty(0, dtype=value.dtype), value) if is_sim(value) else value

    def note_wait():
        ours = [frame for frame in traceback.extract_stack() if "/runner/" in frame.filename][-1:]
        with open("waits.log", "a") as file:
            print(runner.progress().step, *(f"{frame.filename}:{frame.lineno}" for frame in ours), file=file)

    def forward(operation, *args, **kwargs):
        name, (leaves, shape) = operation._opname, _pytree.tree_flatten((args, kwargs))
        tensors = [each for each in leaves if isinstance(each, torch.Tensor)]
        if name not in may_mix and any(each.is_cpu and each.ndim for each in tensors):
            raise RuntimeError(f"{operation} mixes tensors on sim and on cpu")
        blocking = not (kwargs.get("non_blocking") or any(each is True for each in args))
        if name in waiting or (name == "_copy_from" and args[1].is_cpu and blocking):
            note_wait()
        hosts = [to_host(each) for each in leaves]
        args, kwargs = _pytree.tree_unflatten(hosts, shape)
        result = args[1].copy_(args[0]) if name == "_copy_from" else operation(*args, **kwargs)

        def back(value):
            if not isinstance(value, torch.Tensor):
                return value
            memory.append(value)
            for host, given in zip(hosts, leaves, strict=True):
                if host is value and not operation.is_view:
                    resized = is_sim(given) and (given.shape, given.data_ptr()) != (host.shape, host.data_ptr())
                    return over(given, host) if resized else given
            return over(torch._C._acc.create_empty_tensor((0,), value.dtype), value)

        return _pytree.tree_map(back, result)

    memory.append(library := torch.library.Library("_", "IMPL"))
    library.fallback(forward, "PrivateUse1")
    resize = torch.UntypedStorage.resize_  # with which FSDP frees a gathered block
    torch.UntypedStorage.resize_ = lambda storage, size: (
        storage if storage.device.type == "sim" else resize(storage, size)
    )


if "torch" in sys.modules:  # a rank, and not the launcher
    install()
