"""Keeps passwords and tokens out of everything that a run stores or prints.

A secret that comes from the environment stays in the config as its reference, `${oc.env:NAME}`. Only the
object that needs the secret gets the value, from `revealed`. All text for the user goes through `masked`.
"""

import os
import re
from collections.abc import Callable, Iterator, Mapping
from typing import Any
from urllib.parse import quote

MASK = "***"
REFERENCE = re.compile(r"\$\{oc\.env:(\w+)\}")

_SECRET_WORDS = (
    r"pass(word|wd|phrase)|secret|(api|access|secret|private|account)[_-]?key"
    r"|(api|access|auth|bearer|hf|hub|refresh|sas|security|session)[_-]?token|authorization"
)
_SECRET_NAME = re.compile(rf"(?i)(.*[\W_])?({_SECRET_WORDS})")
"""A key whose text is a secret, wherever that text comes from."""
_LIKELY_SECRET_NAME = re.compile(r"(?i)(.*[\W_])?(token|credentials?|auth|pass)")
"""A key or variable that holds a secret if the environment gives its value."""
_TOKEN_OF_A_TEXT = re.compile(r"(?i)(.*[\W_])?(bos|eos|pad|unk|sep|cls|class|mask|start|stop|end|per)_token")
_SECRET_IN_TEXT = [
    re.compile(pattern)
    for pattern in (
        r"://[^\s/:@]*:(?P<secret>[^\s/]+)@",
        r"(?i)\bhttps?://(?P<secret>[^\s/:@]+)@",
        rf"(?i)[?&;]([\w.-]*[_-])?({_SECRET_WORDS}|token|key|sig|signature|credential|auth)"
        r"=(?P<secret>[^\s&#'\"]+)",
        rf"(?i)(?<![a-z])({_SECRET_WORDS})=['\"]?(?P<secret>[^\s&,'\"\]}}]+)",
        r"\b(hf|ghp|gho)_(?P<secret>[A-Za-z0-9]{30,})\b",
    )
]
_SECRET_PART_OF_URL = re.compile(r"://(?:(?P<user>[^\s/]*)@)?[^\s?#]*(?P<query>\S*)")
_SHORTEST_TO_SEARCH = 6
"""A shorter secret is only masked in a URL, since it may well be an ordinary word or number elsewhere."""

_revealed: set[str] = set()


def masked(text: str) -> str:
    """Returns `text` with `***` for each password or token in it. References to the environment stay.

    It finds them in URLs, in assignments such as `password=...`, and wherever the value of a secret that
    this process has taken from the environment occurs.
    """
    for secret in sorted(_revealed, key=len, reverse=True):
        text = text.replace(secret, MASK)
    return _masked_by_form(text)


def masked_values(value: Any, key: str = "") -> Any:
    """Returns a config, or the value of its `key`, with `***` for each secret that is written out in it."""
    return _for_each_text(value, _masked_value, key)


def without_secrets(value: Any, key: str = "") -> Any:
    """Masks both secrets and their references, so that two configs that differ only in those are equal."""

    def hide_references(key: str, text: str) -> str:
        return REFERENCE.sub(lambda found: MASK if _is_secret(key, found) else found[0], text)

    return _for_each_text(value, lambda key, text: _masked_value(key, hide_references(key, text)), key)


def written_secrets(value: Any, key: str = "") -> Iterator[str]:
    """Yields the dotted key of each text in a config that has a secret written out in it."""
    if isinstance(value, str) and _masked_value(key, value) != value:
        yield key
    elif isinstance(value, Mapping | list):
        for name, item in value.items() if isinstance(value, Mapping) else enumerate(value):
            yield from written_secrets(item, f"{key}.{name}" if key else str(name))


def with_public_values(key: str, template: str) -> str:
    """Replaces each reference in the text of `key` by its value, unless that value is a secret."""
    return REFERENCE.sub(lambda found: found[0] if _is_secret(key, found) else os.environ[found[1]], template)


class MissingSecret(LookupError):
    """Raised if a config needs a secret that is not available. The message says how to supply it."""


def revealed(value: Any, key: str = "") -> Any:
    """Returns a config's value with the secrets that it refers to. Raises `MissingSecret` if one is unset."""
    return _for_each_text(value, _revealed_text, key)


def _revealed_text(key: str, text: str) -> str:
    def look_up(found: re.Match[str]) -> str:
        secret = os.environ.get(found[1])
        # A whole URL may have come from the variable, and may do without a password today.
        is_url = found.start() == 0 and (secret is None or "://" in secret)
        if not (is_url or _is_secret(key, found)):
            return found[0]
        if secret is None:
            raise MissingSecret(f"the environment variable {found[1]} is not set. Set it to the secret.")
        if len(secret) >= _SHORTEST_TO_SEARCH and "://" not in secret:
            _revealed.update((secret, quote(secret, safe="")))
        return secret

    if MASK in text and _masked_value(key, text.replace(MASK, "x" * 30)) == text:
        raise MissingSecret(
            "a run does not store passwords or tokens. Give this key again, with the secret in it or with "
            "${oc.env:NAME} in its place."
        )
    return REFERENCE.sub(look_up, text)


def _is_secret(key: str, reference: re.Match[str]) -> bool:
    """Tells whether a reference stands for a secret: by its place in a URL, by a name, or by its value."""
    for name in (_last_name(key), reference[1]):
        is_likely = _LIKELY_SECRET_NAME.fullmatch(name) and not _TOKEN_OF_A_TEXT.fullmatch(name)
        if is_likely or _SECRET_NAME.fullmatch(name):
            return True
    for url in _SECRET_PART_OF_URL.finditer(reference.string):
        if any(url.start(part) <= reference.start() < url.end(part) for part in ("user", "query")):
            return True
    value = os.environ.get(reference[1], "")
    return _masked_by_form(value) != value


def _last_name(key: str) -> str:
    """Returns the last part of a dotted key that is no index of a list."""
    return next((part for part in reversed(key.split(".")) if not part.isdecimal()), "")


def _masked_value(key: str, text: str) -> str:
    if text and _SECRET_NAME.fullmatch(_last_name(key)) and not REFERENCE.search(text):
        return MASK
    return _masked_by_form(text)


def _masked_by_form(text: str) -> str:
    # A reference has a colon in it, so it is set aside while the patterns look for `user:password`.
    references: list[str] = []

    def set_aside(found: re.Match[str]) -> str:
        references.append(found[0])
        return f"\0{len(references) - 1}\0"

    def hide(found: re.Match[str]) -> str:
        if "\0" in found["secret"]:
            return found[0]
        start, end = (place - found.start() for place in found.span("secret"))
        return found[0][:start] + MASK + found[0][end:]

    text = re.sub(r"\$\{[^{}]*\}|\0", set_aside, text)
    for pattern in _SECRET_IN_TEXT:
        text = pattern.sub(hide, text)
    return re.sub(r"\0(\d+)\0", lambda found: references[int(found[1])], text)


def _for_each_text(value: Any, change: Callable[[str, str], str], key: str = "") -> Any:
    """Returns plain data in which `change(key, text)` has replaced each text. Other objects stay."""
    if type(value) is dict:
        return {name: _for_each_text(item, change, f"{key}.{name}") for name, item in value.items()}
    if type(value) is list:
        return [_for_each_text(item, change, key) for item in value]
    return change(key, value) if isinstance(value, str) else value
