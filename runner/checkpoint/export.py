"""A checkpoint's weights as a safetensors file, or as a folder for Hugging Face's `from_pretrained`."""

import json
import math
import os
import shutil
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import safetensors.torch
import torch
from torch import Tensor, nn

from runner.checkpoint.folders import STATE, Checkpoint, sync
from runner.checkpoint.reader import Reader
from runner.errors import Refused
from runner.runs.snapshot import readers

READ_AT_ONCE = 1 << 28  # bytes
SHARD = "1GB"


def to_safetensors(checkpoint: Checkpoint, target: Path) -> None:
    reader, layout = Reader(checkpoint), {}
    keys = reader.weights()
    for name, key in keys.items():
        if (like := reader.stored[key][1]) is None:
            print(f"{target.name} lacks {name}, which is no tensor. Load it with strict=False.")
            continue
        if like.dtype == torch.complex128:
            print(f"{target.name} has {name} as complex64, the widest that safetensors can hold.")
        layout[name] = like.to(torch.complex64) if like.is_complex() else like

    def contents(names: list[str]) -> Iterator[Any]:
        while names:
            count, size = 0, 0
            while count < len(names) and size < READ_AT_ONCE:
                count, size = count + 1, size + layout[names[count]].nbytes
            tensors = reader.read({keys[name]: reader.stored[keys[name]][1] for name in names[:count]})
            yield from (as_bytes(tensors[keys[name]].to(layout[name].dtype)) for name in names[:count])
            names = names[count:]

    mode = readers(checkpoint.path / STATE, target)
    write_safetensors(target, layout, contents, {"format": "pt", "step": str(checkpoint.step)}, mode)


def write_safetensors(
    target: Path, layout: dict[str, Tensor], contents: Any, metadata: dict[str, str], mode: int
) -> None:
    """`contents(names)` gives the bytes of those tensors in turn. The library would need all of them in memory."""
    names = sorted(layout, key=lambda name: -layout[name].element_size())  # so that each is aligned
    header: dict[str, Any] = {"__metadata__": metadata}
    end = 0
    for name in names:
        shape, kind = list(layout[name].shape), _type_name(layout[name].dtype)
        header[name] = {"dtype": kind, "shape": shape, "data_offsets": [end, end + layout[name].nbytes]}
        end += layout[name].nbytes
    text = json.dumps(header).encode()
    text = text.ljust(8 * math.ceil(len(text) / 8))
    write_whole(target, [len(text).to_bytes(8, "little"), text], contents(names), mode=mode)


def write_whole(target: Path, *parts: Iterable[Any], mode: int = 0o666) -> None:
    """The file appears complete, or not at all."""
    draft = target.with_name(f".{target.name}.partial")
    try:
        with open(os.open(draft, os.O_WRONLY | os.O_CREAT | os.O_TRUNC, mode), "wb") as file:
            for part in parts:
                file.writelines(part)
        sync(draft)
        draft.replace(target)
    finally:
        draft.unlink(missing_ok=True)


def as_bytes(tensor: Tensor) -> Any:
    return tensor.contiguous().view(-1).view(torch.uint8).numpy()


def to_hugging_face(checkpoint: Checkpoint, model: nn.Module, target: Path) -> None:
    """The model's own `save_pretrained` knows its library's names and files. It gets weights that are mapped."""
    everything = set(model.parameters())
    savers = [
        each for each in model.modules() if hasattr(each, "save_pretrained") and set(each.parameters()) == everything
    ]
    if not savers:
        raise Refused(
            f"format=hf needs a model with save_pretrained, but {type(model).__name__} has weights outside any."
        )
    draft = target.with_name(f".{target.name}.partial")
    shutil.rmtree(draft, ignore_errors=True)
    mode = readers(checkpoint.path / STATE, target)
    draft.mkdir(mode | (mode & 0o444) >> 2, parents=True)
    try:
        to_safetensors(checkpoint, file := draft / "all")
        state = safetensors.torch.load_file(file)
        file.unlink()
        with torch.no_grad():
            for name, tensor in model.state_dict(keep_vars=True).items():
                if isinstance(tensor, Tensor):
                    tensor.data = state[name]  # the same object, so that tied weights stay tied
        saver: Any = savers[0]
        saver.save_pretrained(draft, max_shard_size=SHARD)
        saved = sum(
            each.numel() for file in draft.rglob("*.safetensors") for each in safetensors.torch.load_file(file).values()
        )
        if saved < sum(each.numel() for each in model.parameters() if each.requires_grad):
            raise Refused(
                "save_pretrained leaves out some of the weights that were trained. With PEFT, name their modules "
                "in modules_to_save. This run's weights are whole in its safetensors file: export it without format=hf."
            )
        draft.rename(target)
    finally:
        shutil.rmtree(draft, ignore_errors=True)


def _type_name(dtype: torch.dtype) -> str:
    written = safetensors.torch.save({"any": torch.empty(0, dtype=dtype)})
    return str(json.loads(written[8:])["any"]["dtype"])
