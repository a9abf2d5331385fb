"""What makes a run the experiment that it is, and what may change while it goes on."""

import hashlib
import os
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from runner.config import masking
from runner.config.frozen import Frozen, flatten
from runner.config.schema import HARDWARE, LENGTH, LOGGING, free_keys
from runner.config.typed import as_number

FREE = free_keys(HARDWARE, LOGGING, LENGTH)
LENGTH_KEYS = free_keys(LENGTH)


def under(key: str, sections: tuple[str, ...]) -> bool:
    return any(key == section or key.startswith(section + ".") for section in sections)


def differences(old: Frozen, new: Frozen) -> dict[str, str]:
    """For each key that differs, a line that says how."""
    before, after = _comparable(old), _comparable(new)
    return {
        key: f"{key}: {masking.masked(before.get(key), key)!r} -> {masking.masked(after.get(key), key)!r}"
        for key in before | after
        if before.get(key) != after.get(key)
    }


def experiment_differences(old: Frozen, new: Frozen, steered: bool) -> list[str]:
    """The differences that make `new` another experiment. `steered`: whether evaluations change its course."""
    free = FREE if steered or old["train"]["patience"] else (*FREE, "eval.every_steps")
    return [line for key, line in differences(old, new).items() if not under(key, free)]


def digests(frozen: Frozen) -> dict[str, str]:
    """Enough to tell later which keys of a config.yaml were edited by hand."""
    values = _comparable(frozen).items()
    return {key: f"{zlib.crc32(repr(value).encode()):08x}" for key, value in values if value is not None}


def variables(frozen: Frozen, salt: str) -> dict[str, str]:
    """A hash of each variable that decides the result. Paths and tokens may differ between allocations."""
    found = {}
    for key, value in flatten(frozen).items():
        for name in masking.VARIABLE.findall(repr(value)) if not under(key, FREE) else ():
            text = os.environ.get(name, "")
            is_path = (
                text.startswith(("/", "~", "./", "../")) or "://" in text or ("/" in text and os.path.exists(text))
            )
            of_the_job = name.startswith("SLURM_") and name != "SLURM_ARRAY_TASK_ID"
            if not (is_path or of_the_job or masking.is_secret_name(f"{key} {name}")):
                found[name] = hashlib.pbkdf2_hmac("sha256", os.fsencode(text), salt.encode(), 20_000).hex()[:16]
    return found


def weights_checksum(weights: str) -> str:
    if not os.path.exists(weights):
        return ""
    return "-".join(f"{checksum(file)['crc32']:08x}" for file in _files_of(Path(weights)))


def checksum(path: Path) -> dict[str, int]:
    crc = 0
    with path.open("rb") as file:
        while block := file.read(1 << 22):
            crc = zlib.crc32(block, crc)
        return {"size": file.tell(), "crc32": crc}


def _files_of(weights: Path) -> Iterator[Path]:
    if weights.is_dir() or weights.name.endswith(".index.json"):
        folder = weights if weights.is_dir() else weights.parent
        yield from sorted([*folder.glob("*.safetensors"), *folder.glob("pytorch_model*.bin")])
    else:
        yield weights


def _comparable(frozen: Frozen) -> dict[str, Any]:
    # The order of phases and hooks is that in which they run.
    orders = {f"{name} (their order)": list(frozen[name]) or None for name in ("phases", "hooks") if frozen.get(name)}
    return {key: as_number(value) for key, value in flatten(frozen).items()} | orders
