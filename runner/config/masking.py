"""Values that are secret: those under names such as token, key, secret or password, and a URL's password."""

import os
import re
from collections.abc import Iterator
from typing import Any

MASK = "***"
WORDS = {"token", "key", "apikey", "secret", "password", "passwd", "passphrase", "credential", "auth", "authorization"}
URL_PASSWORD = re.compile(r"(?<=://)([^/:@\s]*:)([^/\s]+)(?=@)")
VARIABLE = re.compile(r"oc\.env:\s*['\"]?(\w+)")


def is_secret_name(name: object) -> bool:
    """For a key or a variable, such as hub_token, accessKeyId or HF_TOKEN."""
    words = re.findall(r"[A-Z]?[a-z]+|[A-Z]+", str(name))
    return any(word.lower().removesuffix("s") in WORDS for word in words)


def masked(value: Any, name: object = "") -> Any:
    """A copy of `value`, which stands under `name`, to show to others."""
    if isinstance(value, dict):
        return {key: masked(item, f"{name}.{key}") for key, item in value.items()}
    if isinstance(value, list):
        return [masked(item, name) for item in value]
    if _is_secret(value, name):
        return MASK
    return URL_PASSWORD.sub(rf"\1{MASK}", value) if isinstance(value, str) else value


def secrets(value: Any, name: object = "") -> Iterator[str]:
    """What `masked` hides."""
    if isinstance(value, dict | list):
        for key, item in value.items() if isinstance(value, dict) else enumerate(value):
            yield from secrets(item, f"{name}.{key}")
    elif _is_secret(value, name):
        yield str(value)
    elif isinstance(value, str):
        yield from (password for _, password in URL_PASSWORD.findall(value))


def without_secrets(text: str, config: dict[str, Any]) -> str:
    """`text` with the config's secrets masked, and the value of each variable that it reads replaced by its name."""
    hidden = {secret: MASK for secret in secrets(config)}
    hidden |= {os.environ.get(name, ""): f"${{oc.env:{name}}}" for name in VARIABLE.findall(repr(config))}
    for secret in sorted(hidden, key=len, reverse=True):
        if len(secret) >= 6:  # shorter values are counts and flags, and match anywhere
            text = text.replace(secret, hidden[secret])
    return text


def _is_secret(value: Any, name: object) -> bool:
    if isinstance(value, str):
        only_names_a_variable = re.fullmatch(r"\$\{[^,]*\}", value)
        return bool(value) and is_secret_name(name) and not only_names_a_variable and not str(name).endswith("_target_")
    return type(value) is int and value > 99_999 and is_secret_name(name) and "tokens" not in str(name)
