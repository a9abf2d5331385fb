"""`predict`: one row for each sample, in the dataset's order, written as it comes."""

import csv
import io
import json
import math
import tempfile
from collections.abc import Iterable, Iterator, Mapping
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import numpy
import torch
from torch import Tensor, nn

from runner.checkpoint import export
from runner.config import targets
from runner.data import trees
from runner.errors import Refused
from runner.strategies import blocks
from runner.tables import csv_cell
from runner.training.evaluation import Inference
from runner.training.experiment import Experiment
from runner.training.phase import Forward

Columns = dict[str, Any]  # by name, a tensor or a list with one entry for each sample


def write(experiment: Experiment, target: Path) -> int:
    """Every rank must call this. Returns the number of rows on rank 0."""
    context, node = experiment.context, experiment.context.config.predict
    function = targets.function("predict", node) if node else _call_model
    inference = Inference(blocks.compiled(function, context.config), Forward(context, experiment.strategy, function))
    rows = 0

    def in_order() -> Iterator[Columns]:
        nonlocal rows
        for loader in experiment.loaders.values():
            for _, micro_batch, returned in inference.over(loader):
                own = {} if micro_batch.padding else _columns(trees.to_host(returned), micro_batch.samples)
                for columns in filter(None, context.gather_object(own)):
                    rows += len(next(iter(columns.values())))
                    yield columns

    with context.heartbeat.doing("predicting", patient=False):
        if context.rank > 0:
            list(in_order())
        elif target.suffix == ".safetensors":
            _safetensors(in_order(), target)
        else:
            export.write_whole(target, (_csv if target.suffix == ".csv" else _jsonl)(in_order()))
    return rows


def _call_model(model: nn.Module, batch: Any) -> Any:
    return (
        model(**batch) if isinstance(batch, Mapping) else model(batch[0] if isinstance(batch, list | tuple) else batch)
    )


def _columns(returned: Any, samples: int) -> Columns:
    columns = dict(returned) if isinstance(returned, Mapping) else {"output": returned}
    for name, value in columns.items():
        columns[name] = value = (
            torch.from_numpy(value) if isinstance(value, numpy.ndarray) and value.dtype.kind in "biuf" else value
        )
        has_rows = isinstance(value, list | tuple) or getattr(value, "ndim", 0) > 0
        if not has_rows or len(value) != samples or (isinstance(value, tuple) and isinstance(value[0], Tensor)):
            raise Refused(
                f"predict: {name} must be a tensor or list with one entry for each sample. To choose what is written, "
                "name a function of (model, batch) that returns a dict: predict._target_=my_project.predict"
            )
    return columns


def _plain(value: Any) -> Any:
    """For JSON, which has no NaN."""
    value = value.tolist() if hasattr(value, "tolist") else value
    if isinstance(value, list | tuple | dict):
        return {k: _plain(v) for k, v in value.items()} if isinstance(value, dict) else [_plain(each) for each in value]
    if isinstance(value, complex):
        return _plain([value.real, value.imag])
    return None if isinstance(value, float) and not math.isfinite(value) else value


def _rows(chunks: Iterable[Columns]) -> Iterator[dict[str, Any]]:
    for columns in chunks:
        finite = [
            isinstance(each, Tensor) and not each.is_complex() and each.isfinite().all() for each in columns.values()
        ]
        values = [each.tolist() if ok else _plain(each) for each, ok in zip(columns.values(), finite, strict=True)]
        yield from (dict(zip(columns, row, strict=True)) for row in zip(*values, strict=True))


def _jsonl(chunks: Iterable[Columns]) -> Iterator[bytes]:
    return (json.dumps(row, ensure_ascii=False, default=str).encode() + b"\n" for row in _rows(chunks))


def _csv(chunks: Iterable[Columns]) -> Iterator[bytes]:
    """A vector becomes the columns NAME.0, NAME.1 and so on."""

    def flat(name: str, value: Any) -> Iterator[tuple[str, Any]]:
        if not isinstance(value, list | dict):
            yield name, value
            return
        for key, item in value.items() if isinstance(value, dict) else enumerate(value):
            yield from flat(f"{name}.{key}", item)

    header: list[str] = []
    for row in _rows(chunks):
        cells = dict(pair for name, value in row.items() for pair in flat(name, value))
        if header and list(cells) != header:
            raise Refused("predict: the samples' outputs differ in shape, so they fit no table. Use to=FILE.jsonl.")
        lines = [cells.values()] if header else [header := list(cells), cells.values()]
        csv.writer(text := io.StringIO()).writerows([map(csv_cell, line) for line in lines])
        yield text.getvalue().encode()


def _safetensors(chunks: Iterable[Columns], target: Path) -> None:
    """Its header needs the number of rows, so each column waits in a file of its own."""
    layout: dict[str, Tensor] = {}
    with ExitStack() as stack:
        files: dict[str, Any] = {}
        for columns in chunks:
            for name, value in columns.items():
                like = layout.get(name, value[:0])
                if not isinstance(value, Tensor) or (value.shape[1:], value.dtype) != (like.shape[1:], like.dtype):
                    raise Refused(
                        f"predict: safetensors holds only tensors of one shape, and {name} is none. Use to=FILE.jsonl."
                    )
                layout[name] = torch.empty(len(like) + len(value), *value.shape[1:], dtype=value.dtype, device="meta")
                files[name] = files.get(name) or stack.enter_context(tempfile.TemporaryFile(dir=target.parent))
                files[name].write(export.as_bytes(value))

        def contents(names: list[str]) -> Iterator[bytes]:
            for name in names:
                files[name].seek(0)
                while block := files[name].read(1 << 24):
                    yield block

        export.write_safetensors(target, layout, contents, {"format": "pt"}, 0o666)
