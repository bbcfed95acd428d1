"""Keeps secrets out of a run's files: `${oc.env:HF_TOKEN}` stays a reference until it is used."""

import os
import re
from collections.abc import Callable
from typing import Any

from muster.errors import InputError

NAME = r"(\w*(?i:TOKEN|KEY|SECRET|PASSWORD)\w*)"
REFERENCE = re.compile(rf"\$\{{oc\.env:{NAME}\}}")
MENTION = re.compile(rf"""oc\.env:[\s'"\\]*{NAME}""")
SHORTEST = 6  # A shorter value would be found in any text.

_in_use: set[str] = set()  # the names of the variables that this process's configs refer to


def map_text(change: Callable[[str], str], value: Any) -> Any:
    """Applies `change` to every string in nested dicts and lists."""
    if isinstance(value, dict):
        return {key: map_text(change, item) for key, item in value.items()}
    if isinstance(value, list):
        return [map_text(change, item) for item in value]
    return change(value) if isinstance(value, str) else value


def note(written: Any) -> None:
    """Learns which variables a config refers to, before it is resolved."""
    _in_use.update(MENTION.findall(str(written)))


def hide(resolved: Any, written: Any) -> Any:
    """Puts references back wherever `written`, the config before it was resolved, had a `${`."""
    if isinstance(written, dict) and isinstance(resolved, dict):
        return {key: hide(value, written.get(key)) for key, value in resolved.items()}
    if isinstance(written, list) and isinstance(resolved, list):
        return [hide(*pair) for pair in zip(resolved, written, strict=True)]
    if "${" not in str(written):
        return resolved
    named = set(MENTION.findall(str(written)))
    return map_text(lambda text: scrub(text, also=named), resolved)


def scrub(text: str, also: set[str] | frozenset[str] = frozenset()) -> str:
    """The text with each secret replaced by its reference. Those in `also` may be short."""
    values = {name: os.environ.get(name, "") for name in sorted(_in_use)}
    names = {
        value: name
        for name, value in values.items()
        if len(value) >= (1 if name in also else SHORTEST)
    }
    if not names:
        return text
    secrets = "|".join(map(re.escape, sorted(names, key=len, reverse=True)))
    return re.sub(
        f"{REFERENCE.pattern}|{secrets}",
        lambda found: found[0] if found[1] else f"${{oc.env:{names[found[0]]}}}",
        text,
    )


def reveal(value: Any) -> Any:
    """Reads each reference from the environment."""
    return map_text(lambda text: REFERENCE.sub(_read, text), value)


def _read(reference: re.Match[str]) -> str:
    name = reference[1]
    if name not in os.environ:
        raise InputError(
            f"The config needs the variable {name}, which is not set. A secret is never stored "
            f"with a run, so export {name} before each start."
        )
    _in_use.add(name)
    return os.environ[name]
