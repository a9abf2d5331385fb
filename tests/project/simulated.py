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
    from torch.utils import backend_registration

    import runner

    aten, memory = torch.ops.aten, []  # which is never freed
    on_cpu = torch._C.DispatchKeySet(torch._C.DispatchKey.CPU)
    waiting = ("_local_scalar_dense", "nonzero", "equal", "masked_select", "_unique2")
    may_mix = ("copy_", "_copy_from", "_to_copy", "index", "index_put_", "_index_put_impl_", "_foreach_copy_")

    class Module(backend_registration._DummyBackendModule):
        Stream, Event = torch.cpu.Stream, torch.cpu.Event
        Stream.stream_id = Stream.device_index = Stream.device_type = 0  # FSDP reads these of any device but the CPU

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
        if isinstance(value, list | tuple):
            return [to_host(each) for each in value]
        if isinstance(value, torch.device) and value.type == "sim":
            return torch.device("cpu")
        if not is_sim(value):
            return value
        return (
            over(torch.empty(0, dtype=value.dtype), value)
            if value.numel()
            else torch.empty(value.shape, dtype=value.dtype)
        )

    def leaves_of(values):
        return [leaf for value in values for leaf in (value if isinstance(value, list | tuple) else [value])]

    def note_wait():
        ours = [frame for frame in traceback.extract_stack() if "/runner/" in frame.filename]
        within = any(frame.name == "step" for frame in ours[:-1])  # and so before the step counts as finished
        with open("waits.log", "a") as file:
            print(
                runner.progress().step + within, *(f"{frame.filename}:{frame.lineno}" for frame in ours[-1:]), file=file
            )

    def forward(operation, *args, **kwargs):
        name, leaves = operation._opname, leaves_of([*args, *kwargs.values()])
        tensors = [each for each in leaves if isinstance(each, torch.Tensor)]
        if name not in may_mix and any(each.is_cpu and each.ndim for each in tensors):
            raise RuntimeError(f"{operation} mixes tensors on sim and on cpu")
        blocking = not (kwargs.get("non_blocking") or any(each is True for each in args))
        if name in waiting or (name == "_copy_from" and args[1].is_cpu and blocking):
            note_wait()
        args, kwargs = to_host(args), {key: to_host(value) for key, value in kwargs.items()}
        hosts = leaves_of([*args, *kwargs.values()])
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

        return type(result)(map(back, result)) if isinstance(result, list | tuple) else back(result)

    memory.append(library := torch.library.Library("_", "IMPL"))
    library.fallback(forward, "PrivateUse1")
    for name in ("all_reduce", "all_gather", "broadcast", "reduce"):
        collective = getattr(torch.distributed, name)
        setattr(torch.distributed, name, lambda *args, call=collective, **more: call(*to_host(args), **more))

    def set_data(parameter, value):  # PyTorch lets `.data` change the device only for its own kinds
        if value.device == parameter.device:
            return torch.Tensor.data.__set__(parameter, value)
        torch.utils.swap_tensors(parameter, torch.nn.Parameter(value.detach(), parameter.requires_grad))

    torch.nn.Parameter.data = property(torch.Tensor.data.__get__, set_data)
    resize = torch.UntypedStorage.resize_  # with which FSDP frees a gathered block
    torch.UntypedStorage.resize_ = lambda storage, size: (
        storage if storage.device.type == "sim" else resize(storage, size)
    )


if "torch" in sys.modules:  # a rank, and not the launcher
    install()
