"""What a record means: a text, a prompt with its completion, or a chat."""

import json
import re
from collections.abc import Mapping
from typing import Any, NamedTuple

from launcher import Refusal
from launcher.plugins import suggest

Message = dict[str, Any]

# The columns that each layout needs. Of several that a record has, the first counts.
_LAYOUTS = (("prompt", "completion"), ("text",), ("messages",), ("instruction", "output"))
_COLUMNS = ("text", "prompt", "completion", "messages", "instruction", "input", "output", "system")
_ROLES = {
    **{role: role for role in ("system", "developer", "user", "assistant", "tool")},
    "human": "user",
    "gpt": "assistant",
    "model": "assistant",
    "observation": "tool",
}


class Unusable(Exception):
    """A record cannot be trained on. The message has the cause, then the fix, but not the place."""


class Pair(NamedTuple):
    """Only the completion is learnt."""

    prompt: str
    completion: str


class Chat(NamedTuple):
    """The assistant's turns are learnt, apart from those that have a "weight" of 0."""

    messages: list[Message]
    tools: Any = None


class Layouts:
    """Reads records whose columns may have other names: `renamed` gives them, by their meaning."""

    def __init__(self, renamed: Mapping[str, str | None]) -> None:
        for meaning in renamed:
            if meaning not in _COLUMNS:
                raise Refusal(
                    f"recipe.columns.{meaning} is not a kind of column.\n"
                    + suggest(meaning, _COLUMNS, "recipe.columns.")
                )
        self.renamed = {meaning: _plain(n) for meaning, n in renamed.items() if n is not None}
        chosen = [layout for layout in _LAYOUTS if self.renamed.keys() & layout]
        self._layouts = chosen or _LAYOUTS
        self.remarks: list[str] = []  # on the records so far
        self.unseen = dict(self.renamed)  # the names that none of them has

    def __call__(self, record: Mapping[str, Any], has_template: bool) -> str | Pair | Chat:
        given = {_plain(name): value for name, value in record.items() if value is not None}
        usual = {"messages": given["conversations"]} if "conversations" in given else {}
        taken = {*self.renamed, *self.renamed.values()}
        columns = {name: value for name, value in (usual | given).items() if name not in taken}
        columns |= {meaning: given[n] for meaning, n in self.renamed.items() if n in given}
        self.unseen = {meaning: n for meaning, n in self.unseen.items() if n not in given}
        found = [layout for layout in self._layouts if columns.keys() >= set(layout)]
        if not found:
            raise self._lacking(columns, list(given))
        if len(found) > 1:
            first, second = (" and ".join(layout) for layout in found[:2])
            self._remark(
                f"has {first}, which is trained on, and also {second}. To use that, "
                f"set recipe.columns.{found[1][0]} to its column."
            )
        match found[0][0]:
            case "text":
                return _text(columns, "text")
            case "prompt" if all(_is_chat(columns[name]) for name in found[0]):
                prompt, completion = (_messages(_parsed(columns[name])) for name in found[0])
                return _chat([*({**turn, "weight": 0} for turn in prompt), *completion], columns)
            case "prompt":
                if columns.get("system"):
                    self._remark("has a system column, which only a chat uses.")
                return Pair(_text(columns, "prompt"), _text(columns, "completion"))
            case "messages":
                return _chat(_messages(_parsed(columns["messages"])), columns)
        return _alpaca(columns, has_template)

    def _remark(self, remark: str) -> None:
        if remark not in self.remarks:
            self.remarks.append(remark)

    def _lacking(self, columns: Mapping[str, Any], present: list[str]) -> Unusable:
        begun = [layout for layout in self._layouts if columns.keys() & layout] or self._layouts
        needs = ", or ".join(" and ".join(self.renamed.get(c, c) for c in each) for each in begun)
        return Unusable(
            f"it needs {needs}, and has {', '.join(present) or 'no values'}.\nFill it in, or name "
            "other columns, as in recipe.columns.prompt=question recipe.columns.completion=answer."
        )


def _plain(name: object) -> str:
    return str(name).strip().lower()


def _text(columns: Mapping[str, Any], name: str) -> str:
    if not isinstance(value := columns.get(name, ""), str):
        raise Unusable(f"its {name} is {value!r:.60}, which is not text.\nSave it as a string.")
    return value


def _is_chat(value: Any) -> bool:
    is_in_cell = isinstance(value, str) and re.match(r'\[\s*\{\s*"(role|content)"', value)
    return isinstance(value, list) or bool(is_in_cell)


def _parsed(value: Any) -> Any:
    """A table has a list or a mapping as JSON in one cell."""
    try:
        return json.loads(value) if isinstance(value, str) and value else value
    except ValueError as error:
        raise Unusable(f"{value!r:.60} is not JSON ({error}).\nWrite it with json.dumps.") from None


def _messages(turns: Any) -> list[Message]:
    if not (isinstance(turns, list) and all(isinstance(turn, dict) for turn in turns)):
        raise Unusable(
            f"{turns!r:.60} is not a list of messages.\n"
            'Write [{"role": "user", "content": "..."}, {"role": "assistant", "content": "..."}].'
        )
    return list(map(_message, turns))


def _message(turn: Mapping[str, Any]) -> Message:
    message = {key: value for key, value in turn.items() if value is not None}
    role = message.pop("role", message.pop("from", None))
    content = message.pop("content", message.pop("value", "" if "tool_calls" in message else None))
    if role == "function_call":
        message["tool_calls"] = [{"type": "function", "function": _parsed(content)}]
        role, content = "assistant", ""
    if message.get("weight", 1) not in (0, 1):
        raise Unusable(f"a message has the weight {message['weight']!r}.\nGive 0 or 1.")
    if _plain(role) not in _ROLES:
        raise Unusable(f"a message has the role {role!r}.\n{suggest(role, _ROLES)}")
    if isinstance(content, list) and all(map(_is_text_part, content)):
        content = "".join(part["text"] for part in content)
    if not isinstance(content, str):
        raise Unusable(f"a message of the {role} has {content!r:.60} as its content.\nGive text.")
    return {**message, "role": _ROLES[_plain(role)], "content": content}


def _is_text_part(part: Any) -> bool:
    return isinstance(part, dict) and isinstance(part.get("text"), str)


def _chat(messages: list[Message], columns: Mapping[str, Any]) -> Chat:
    if not any(turn["role"] == "assistant" and turn.get("weight") != 0 for turn in messages):
        raise Unusable("the assistant never speaks, or only with weight 0.\nRemove it.")
    if (system := _text(columns, "system")) and messages[0]["role"] != "system":
        messages = [{"role": "system", "content": system}, *messages]
    return Chat(messages, _parsed(columns.get("tools")) or None)


def _alpaca(columns: Mapping[str, Any], has_template: bool) -> Pair | Chat:
    instruction, extra, output = (_text(columns, n) for n in ("instruction", "input", "output"))
    if columns.get("history"):
        raise Unusable("it has a history, which is not read.\nWrite the whole chat as messages.")
    if has_template:
        asked = "\n\n".join(filter(None, [instruction, extra]))
        turns = [{"role": "user", "content": asked}, {"role": "assistant", "content": output}]
        return _chat(turns, columns)
    sections = [_text(columns, "system"), f"### Instruction:\n{instruction}"]
    sections += [extra and f"### Input:\n{extra}", "### Response:\n"]
    return Pair("\n\n".join(filter(None, sections)), output)
