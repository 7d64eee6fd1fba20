"""Checks the `messages` of a line of JSON, and brings them into one form."""

import re
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from runner.contracts import InputError

Message = dict[str, Any]
"""A `role`, and a `content` that is a list of `{"type": "text", "text"}` and `{"type": "image", "path"}`."""

_ROLES = ("system", "developer", "user", "assistant", "tool", "ipython")
_PARTS = '{"type": "text", "text": …} or {"type": "image", "path": …}'


def messages_of(record: Mapping[str, Any]) -> list[Message]:
    """Returns a line's conversation. An image without a path takes the next one of the line's `images`."""
    listed = record.get("images") or record.get("image") or []
    unclaimed = iter(listed if isinstance(listed, list) else [listed])
    messages = [_message(each, unclaimed) for each in record["messages"]]
    paths = image_paths(messages)
    if left_over := [path for path in unclaimed if path not in paths]:
        raise InputError(f'no message shows the image {left_over[0]}. Add the part {{"type": "image"}}.')
    if not any(map(is_answer, messages)):
        raise InputError('it has no answer to learn from. Add a message with the role "assistant".')
    if image_paths([message for message in messages if message["role"] == "assistant"]):
        raise InputError(
            "an answer holds an image, but the model writes only text. Move it to a user's turn."
        )
    return messages


def is_answer(message: Message) -> bool:
    """Returns whether a message is labelled. As in OpenAI's files, the `weight` 0 leaves an answer out."""
    return message["role"] == "assistant" and message.get("weight") != 0


def parts_of(message: Message) -> list[dict[str, str]]:
    """Returns a message's content as a list of parts, also if it is a string."""
    content = message["content"]
    return [{"type": "text", "text": content}] if isinstance(content, str) else content


def image_paths(messages: Sequence[Message]) -> list[str]:
    """Returns the paths of the images, in their order in the conversation."""
    return [part["path"] for message in messages for part in parts_of(message) if part["type"] == "image"]


def _message(given: Any, unclaimed: Iterator[Any]) -> Message:
    if not isinstance(given, dict) or given.get("role") not in _ROLES:
        problem = f"a message needs a `role` out of {', '.join(_ROLES[:5])}, and a `content`"
        raise InputError(f"{problem}, but one is {str(given)[:80]}")
    # Tables of data write null for the keys that other rows have, but a template only asks if a key is there.
    message = {key: value for key, value in given.items() if value is not None}
    content = message.get("content", "" if message.get("tool_calls") else None)
    if not isinstance(content, str | list):
        raise InputError(f"a message's `content` must be a string, or a list of {_PARTS}.")
    if message.get("weight", 1) not in (0, 1):
        raise InputError(f"a message's `weight` must be 0 or 1, not {message['weight']}.")
    return message | {"content": [_part(part, unclaimed) for part in parts_of({"content": content})]}


def _part(given: Any, unclaimed: Iterator[Any]) -> dict[str, str]:
    match given:
        case {"type": "text", "text": str(text)}:
            return {"type": "text", "text": text}
        case {"type": "image_url", "image_url": {"url": url}}:
            path = url
        case {"type": "image"}:
            path = given.get("path") or given.get("image") or given.get("url") or next(unclaimed, None)
        case _:
            raise InputError(f"a part of a message must be {_PARTS}, but one is {str(given)[:80]}")
    if (
        not isinstance(path, str)
        or re.match(r"data:|\w+://", path)
        or re.search("[^/]{256}|.{4096}|\0", path)
    ):
        raise InputError(f"an image needs the `path` of a file on this machine, not {str(path)[:60]}.")
    return {"type": "image", "path": path}
