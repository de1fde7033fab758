"""A file with a prompt on each line, as plain text or as JSON."""

import dataclasses
import enum
import json
import re
from pathlib import Path
from typing import Any

from jquant.cli.texts import read_lines

_PROMPT_FIELDS = ("prompt", "text", "messages")


class Format(enum.StrEnum):
    LINES = "lines"
    JSONL = "jsonl"


@dataclasses.dataclass(frozen=True, kw_only=True)
class Line:
    """Attributes:
    value: its text, or what its JSON holds.
    prompt: a text or a conversation. It is empty on a blank line of plain text, which keeps its place in the output.
    fields: the others that its JSON object has.
    """

    number: int
    value: Any
    prompt: Any
    fields: dict[str, Any] = dataclasses.field(default_factory=dict)


def read_prompts(path: Path, encoding: str, kind: Format | None) -> list[Line]:
    lines = read_lines(path, encoding)
    if kind is None:
        is_json = path.suffix.lower() in (".jsonl", ".ndjson", ".json") or next(filter(None, lines)).startswith("{")
        kind = Format.JSONL if is_json else Format.LINES
    if kind is Format.LINES:
        return [Line(number=number, value=line, prompt=line) for number, line in enumerate(lines, 1)]
    return [_parsed(number, line) for number, line in enumerate(lines, 1) if line]


def _parsed(number: int, line: str) -> Line:
    from jquant.errors import InputError

    try:
        value = json.loads(line)
    except (ValueError, RecursionError) as error:
        raise InputError(
            f"Line {number} is not JSON: {line!r:.60}. Write one whole value on each line, "
            "or pass --input-format lines for plain text."
        ) from error
    prompt, fields = value, {}
    if isinstance(value, dict):
        if len(named := [name for name in _PROMPT_FIELDS if name in value]) != 1:
            raise InputError(
                f"Line {number} has the fields {', '.join(value) or '(none)'}; "
                f"it needs exactly one of {', '.join(_PROMPT_FIELDS)}."
            )
        fields = dict(value)
        prompt = fields.pop(named[0])
    if not isinstance(prompt, str | list) or not prompt:
        raise InputError(f"Line {number} has the prompt {json.dumps(prompt):.60}; give a text or a list of messages.")
    for role in (message["role"] for message in prompt if isinstance(message, dict) and "role" in message):
        # Chat templates pass over a role that they do not know, or copy it for a model that never saw it.
        if not (isinstance(role, str) and re.fullmatch("[a-z_]+", role)):
            raise InputError(f"Line {number} has the role {role!r:.30}; write it like user, assistant or system.")
    return Line(number=number, value=value, prompt=prompt, fields=fields)
