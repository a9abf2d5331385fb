"""`predict`: one row for each sample, in the dataset's order, written as it comes."""

import csv
import io
import json
import math
import tempfile
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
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
NO_TABLE = "predict: the samples' outputs differ in shape, so they fit no table. Use to=FILE.jsonl."


def write(experiment: Experiment, target: Path) -> int:
    """Every rank must call this. Returns the number of rows on rank 0."""
    context, node = experiment.context, experiment.context.config.predict
    function = targets.function("predict", node) if node else _call_model
    inference = Inference(blocks.compiled(function, context.config), Forward(context, experiment.strategy, function))
    encode: Callable[[Columns], Any] = {".csv": _csv, ".jsonl": _jsonl}.get(target.suffix, dict)
    rows = 0

    def in_order() -> Iterator[Any]:
        """Each rank encodes its own rows, since writing numbers as text can take longer than the model."""
        nonlocal rows
        for loader in experiment.loaders.values():
            for _, micro_batch, returned in inference.over(loader):
                own = {} if micro_batch.padding else _columns(trees.to_host(returned), micro_batch.samples)
                chunks = context.gather_object((micro_batch.samples, encode(own)) if own else None)
                for samples, chunk in filter(None, chunks):
                    rows += samples
                    yield chunk

    with context.heartbeat.doing("predicting", patient=False):
        if context.rank > 0:
            list(in_order())
        elif target.suffix == ".safetensors":
            _safetensors(in_order(), target)
        else:
            export.write_whole(target, _under_one_header(in_order()) if target.suffix == ".csv" else in_order())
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
    if isinstance(value, list | tuple):
        return [_plain(each) for each in value]
    if isinstance(value, Mapping):
        return {key: _plain(each) for key, each in value.items()}
    if isinstance(value, complex):
        return _plain([value.real, value.imag])
    return None if isinstance(value, float) and not math.isfinite(value) else value


def _values(column: Any) -> list[Any]:
    is_finite = isinstance(column, Tensor) and not column.is_complex() and column.isfinite().all()
    return column.tolist() if is_finite else _plain(column)


def _jsonl(columns: Columns) -> bytes:
    encode = json.JSONEncoder(ensure_ascii=False, default=str).encode
    rows = zip(*map(_values, columns.values()), strict=True)
    return "".join(encode(dict(zip(columns, row, strict=True))) + "\n" for row in rows).encode()


def _csv(columns: Columns) -> tuple[bytes, bytes]:
    """The header and the rows."""
    flat = dict(pair for name, column in columns.items() for pair in _flat(str(name), _values(column)))
    csv.writer(header := io.StringIO()).writerow(map(csv_cell, flat))
    csv.writer(rows := io.StringIO()).writerows(zip(*flat.values(), strict=True))
    return header.getvalue().encode(), rows.getvalue().encode()


def _flat(name: str, values: Sequence[Any]) -> Iterator[tuple[str, Sequence[Any]]]:
    """A column of vectors becomes the columns NAME.0, NAME.1 and so on."""
    kinds = set(map(type, values))
    if not kinds & {list, dict}:
        yield name, values if kinds <= {int, float} else list(map(csv_cell, values))
        return
    if len(kinds) > 1 or len(set(map(tuple if dict in kinds else len, values))) > 1:
        raise Refused(NO_TABLE)
    for key in values[0] if dict in kinds else range(len(values[0])):
        yield from _flat(f"{name}.{key}", [value[key] for value in values])


def _under_one_header(chunks: Iterable[tuple[bytes, bytes]]) -> Iterator[bytes]:
    first = None
    for header, rows in chunks:
        if first is None:
            yield (first := header)
        if header != first:
            raise Refused(NO_TABLE)
        yield rows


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
