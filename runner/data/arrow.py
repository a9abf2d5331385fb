"""Rows of a Hugging Face table, straight from its Arrow memory. Its own formatter takes several times as long."""

from collections.abc import Callable
from functools import cache
from typing import Any

import numpy
import torch


def readers(dataset: Any, like: Any) -> list[Callable[[list[int], Any], Any]]:
    """If `dataset` is a table: functions of indices and unused seeds that may give a collated batch, quickest first."""
    if not hasattr(dataset, "__getitems__") or not hasattr(dataset, "column_names"):
        return []
    rows = cache(lambda: Rows(dataset, like))
    in_torch_format = getattr(dataset, "format", {}).get("type") == "torch"
    return [*[lambda indices, _: rows()(indices)] * in_torch_format, lambda indices, _: dataset[indices]]


class Rows:
    """Gives what `table[indices]` does in torch format, for columns of numbers and of equally long lists of them."""

    def __init__(self, table: Any, like: dict[str, torch.Tensor]) -> None:
        self.table, self.like = table, like
        self.chunks = table.data.table.select(list(like)).to_batches()
        self.starts = numpy.cumsum([0, *map(len, self.chunks)])
        # A shuffled or split table has no public name for the rows that it has kept.
        self.kept = None if table._indices is None else table._indices.column(0).to_numpy().astype(numpy.int64)
        self.columns = cache(self._columns)

    def __call__(self, indices: list[int]) -> Any:
        rows = numpy.array(indices) % len(self.table)
        rows = rows if self.kept is None else self.kept[rows]
        numbers = numpy.searchsorted(self.starts, rows, "right") - 1
        chunks = [self.columns(number) for number in numbers.tolist()]
        if any(columns is None for columns in chunks):
            return self.table[indices]
        places = list(zip(chunks, (rows - self.starts[numbers]).tolist(), strict=True))
        arrays = {name: numpy.array([columns[name][row] for columns, row in places]) for name in self.like}
        return {name: torch.from_numpy(array).to(self.like[name].dtype) for name, array in arrays.items()}

    def _columns(self, number: int) -> Any:
        """One chunk's, as views. None if it has a gap, or a list of another length."""
        columns = {}
        for name, like in self.like.items():
            column = self.chunks[number].column(name)
            for length in like.shape[1:]:
                if column.null_count or (column.value_lengths().to_numpy() != length).any():
                    return None
                column = column.flatten()
            if column.null_count:
                return None
            columns[name] = column.to_numpy(zero_copy_only=False).reshape(-1, *like.shape[1:])
        return columns
