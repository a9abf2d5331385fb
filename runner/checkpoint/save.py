"""Writing checkpoints: each rank copies its share of the components, and a thread writes it while training goes on."""

import copy
import os
import shutil
import time
from collections.abc import Callable
from concurrent import futures
from concurrent.futures import Future, ThreadPoolExecutor
from functools import partial
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch import Tensor
from torch.distributed.tensor import DTensor

from runner.checkpoint import folders
from runner.checkpoint.folders import STATE, Checkpoint
from runner.checkpoint.state import Components, Exclusive
from runner.config.identity import checksum
from runner.distributed import devices
from runner.distributed.context import Context
from runner.errors import WARNING, Failure, retrying
from runner.strategies.base import fingerprints, local, share_out

LAST_WAIT_S, RETRY_S = 3.0, 5.0
Entries = dict[str, Any]


class Checkpointer:
    """Every rank must call each method, in the same order."""

    def __init__(
        self,
        context: Context,
        components: Components,
        frozen: dict[str, Tensor],
        trained: set[str],
        loaded: Checkpoint | None,
    ) -> None:
        """`frozen` are tensors to store only once, unless they change; `trained` are keys that must be finite."""
        self.context, self.components, self.frozen, self.trained = context, components, frozen, trained
        self.folder = context.run.checkpoints
        self.shelf = (
            None if context.rank else retrying(partial(folders.Shelf, self.folder, context.config.checkpoint.keep))
        )
        self.thread = ThreadPoolExecutor(1, thread_name_prefix="checkpoint")
        self.writing: Future[Any] | None = None
        self.staged: Callable[[], None] | None = None  # copied, and not yet handed to the thread
        self.buffers: dict[str, Tensor] = {}
        self.saves, self.warm = 0, False
        earlier = Checkpoint(0, 0, loaded.frozen) if loaded and loaded.frozen else None
        self.frozen_name = earlier and earlier.path.name
        self.frozen_prints: dict[str, int] = earlier.manifest["fingerprints"] if earlier else {}

    def stage(self, step: int, best_step: int | None, *, for_good: bool = False, in_place: bool = False) -> None:
        """Take the checkpoint's content. It replaces one that was staged and not started.

        `in_place` makes no copy, for a caller that will wait until it is written.
        """
        self.wait()
        self.saves += 1
        draft = self.folder / f".draft-{step}-{self.saves}"
        unchanged = self._store_frozen(draft, step)
        entries, values = self._share(lambda key: key not in unchanged)
        if in_place:
            self.buffers.clear()
        else:
            entries = {key: self._copy(key, value) for key, value in entries.items()}
        manifest = {"best_step": best_step, "frozen": self.frozen_name}

        def commit(files: dict[str, Any]) -> None:
            assert self.shelf
            self.shelf.commit(draft, step, manifest | files, for_good)

        copied = devices.marker(self.context.device)
        self.staged = partial(self._write, draft, step, entries, copy.deepcopy(values), copied, commit)

    def warm_up(self) -> None:
        """Have the thread make the buffers ahead of the first save: fresh memory takes long to fault in."""
        if not self.saves and not self.warm:
            self.warm, (entries, _) = True, self._share(lambda key: key not in self.frozen)
            tensors = {key: value for key, value in entries.items() if isinstance(value, Tensor)}
            self.writing = self.thread.submit(lambda: [self._buffer(*each).zero_() for each in tensors.items()])

    def start(self) -> None:
        if self.staged:
            self.writing, self.staged = self.thread.submit(self.staged), None

    def wait(self) -> None:
        if self.writing:
            writing, self.writing = self.writing, None
            writing.result()

    def let_finish(self) -> None:
        """For a rank that is about to fail, by itself: a write that is nearly done is worth a short wait."""
        if self.writing:
            futures.wait([self.writing], LAST_WAIT_S)

    def raise_if_failed(self) -> None:
        if self.writing and self.writing.done():
            self.wait()

    def _store_frozen(self, draft: Path, step: int) -> set[str]:
        """Returns the keys whose values the folder of frozen weights has."""
        if not self.frozen:
            return set()
        own = zip(self.frozen.values(), fingerprints(self.frozen.values()), strict=True)
        parts = self.context.all_gather_object([each * self._counts_once(tensor) for tensor, each in own])
        prints = {key: sum(each) % 2**64 for key, *each in zip(self.frozen, *parts, strict=True)}
        if not self.frozen_name:
            self.frozen_prints = prints
            self.frozen_name = self.context.all_gather_object(f"frozen-{os.urandom(4).hex()}")[0]

            def seal(files: dict[str, Any]) -> None:
                folders.seal(draft, self.folder / str(self.frozen_name), files | {"fingerprints": prints})

            self._write(draft, step, self._share(self.frozen.__contains__)[0], None, lambda: None, seal)
        return {key for key in prints if prints[key] == self.frozen_prints.get(key)}

    def _counts_once(self, tensor: Tensor) -> bool:
        """Whether this is the first rank that holds its part of `tensor`."""
        if isinstance(tensor, DTensor):
            return not any((tensor.device_mesh.get_coordinate() or [])[:-1])
        return self.context.rank == 0

    def _share(self, wanted: Callable[[str], bool]) -> tuple[Entries, dict[str, Entries]]:
        """What this rank writes, which is its shards and an even part of what all ranks hold; and state.pt."""
        own, common, values = {}, {}, dict[str, Entries]()
        for name, component in self.components.items():
            values[name] = {}
            for field, value in component.state_dict().items():
                if not isinstance(value, Tensor | Exclusive):
                    values[name][field] = value
                elif not wanted(key := f"{name}/{field}"):
                    continue
                elif isinstance(value, Exclusive):
                    own[key] = value.value
                elif not isinstance(value, DTensor):
                    common[key] = value
                elif self._counts_once(value):
                    own[key] = value
        owners = share_out({key: common[key].nbytes for key in sorted(common)}, [0] * self.context.size)
        own |= {key: value for key, value in common.items() if owners[key] == self.context.rank}
        detached = {
            key: value.detach().resolve_conj() if isinstance(value, Tensor) else value for key, value in own.items()
        }
        return detached, values if self.context.rank == 0 else {}

    def _buffer(self, key: str, tensor: Tensor) -> Tensor:
        """Host memory for this rank's part, kept between saves."""
        own, buffer = local(tensor), self.buffers.get(key)
        if buffer is None or (buffer.shape, buffer.dtype) != (own.shape, own.dtype):
            self.buffers[key] = torch.empty_like(own, device="cpu", pin_memory=devices.can_pin(own.device))
        return self.buffers[key]

    def _copy(self, key: str, value: Any) -> Any:
        if not isinstance(value, Tensor):
            return copy.deepcopy(value)
        buffer = self._buffer(key, value).copy_(local(value), non_blocking=True)
        if not isinstance(value, DTensor):
            return buffer
        return DTensor(buffer, value._spec, requires_grad=False)  # from_local would move it back to the device

    def _write(
        self,
        draft: Path,
        step: int,
        entries: Entries,
        values: Any,
        copied: Callable[[], None],
        commit: Callable[[Any], Any],
    ) -> None:
        copied()
        for key in self.trained & entries.keys():
            if not (own := local(entries[key])).sum().isfinite() and not own.isfinite().all():
                name = key.partition("/")[2]
                raise Failure(f"{name} is not finite after step {step}. No checkpoint was written over the good ones.")
        deadline = time.monotonic() + RETRY_S
        while True:
            error, files = self._on_all_ranks(partial(self._write_files, draft, entries, values))
            if not error:
                listed = {"files": {name: value for part in files for name, value in part.items()}}
                # On every rank, a finished write is then a visible checkpoint.
                error, _ = self._on_all_ranks(partial(commit, listed) if self.context.rank == 0 else dict)
            if not error:
                return
            full = shutil.disk_usage(self.context.run.path).free < 1e6
            self._on_all_ranks(partial(shutil.rmtree, draft, ignore_errors=True))
            if self._on_all_ranks(lambda: time.monotonic() > deadline)[1][0]:
                reason = "the disk is full" if full else error
                raise Failure(f"the checkpoint of step {step} cannot be written: {reason}. Resume from an earlier one.")
            time.sleep(0.5)

    def _write_files(self, draft: Path, entries: Entries, values: Any) -> dict[str, Any]:
        dcp.save(
            entries,
            # With no copy ahead, the writer does not touch CUDA from this thread for tensors on the host.
            storage_writer=dcp.FileSystemWriter(draft, per_thread_copy_ahead=0),
            planner=dcp.DefaultSavePlanner(flatten_state_dict=False, flatten_sharded_tensors=False),
            process_group=self.context.checkpoint_group,
            no_dist=self.context.size == 1,
        )
        written = [*draft.glob(f"__{self.context.rank}_*"), *[draft / ".metadata"] * (self.context.rank == 0)]
        if values:
            with (draft / STATE).open("wb") as file:
                torch.save(values, file)
            folders.sync(draft / STATE)
            written.append(draft / STATE)
        return {file.name: checksum(file) for file in written}

    def _on_all_ranks(self, work: Callable[[], Any]) -> tuple[str | None, list[Any]]:
        """The first error of the file system on any rank, and each rank's result."""
        outcome: tuple[str | None, Any]
        try:
            outcome = None, work()
        except (dcp.CheckpointException, OSError) as error:
            cause = next(iter(error.failures.values()))[0] if isinstance(error, dcp.CheckpointException) else error
            outcome = f"{cause.__context__ or cause}", None
        outcomes = [outcome] * self.context.size
        if self.context.size > 1:
            dist.all_gather_object(outcomes, outcome, group=self.context.checkpoint_group)
        return next((error for error, _ in outcomes if error), None), [result for _, result in outcomes]


def newest_whole(context: Context) -> Checkpoint | None:
    """The newest checkpoint that passes its checksums. Every rank must call this; each checks some of the files."""
    folder, damaged = context.run.checkpoints, dict[Checkpoint, str]()
    for candidate in reversed(context.all_gather_object([] if context.rank else folders.listed(folder))[0]):
        if damage := next(filter(None, context.all_gather_object(candidate.damage(context.rank, context.size))), None):
            damaged[candidate] = f"The checkpoint of step {candidate.step} is damaged: {damage}."
            continue
        for bad, message in () if context.rank else damaged.items():
            context.say(f"{WARNING}{message} Falling back to step {candidate.step}.")
            bad.set_aside()
        return candidate
    if damaged:
        raise Failure(f"no checkpoint is whole. {' '.join(damaged.values())} To start over, delete {folder}.")
    return None
