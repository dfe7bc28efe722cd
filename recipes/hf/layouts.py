"""Interpret a record by its columns: as a text, a prompt with its completion, or a chat."""

import ast
import itertools
import json
import re
from collections.abc import Iterable, Mapping
from contextlib import suppress
from typing import Any, NamedTuple

from launcher import Refusal
from launcher.plugins import suggest

from ..corpus import IGNORED

Message = dict[str, Any]

# The columns that each layout needs. Of several that a record has, the first counts.
_LAYOUTS = (("prompt", "completion"), ("text",), ("messages",), ("instruction", "output"))
_COLUMNS = (
    *("text", "prompt", "completion", "messages", "instruction", "input", "output", "system"),
    "input_ids",
)
_TOKEN_MASKS = ("completion_mask", "assistant_masks", "loss_mask")  # which mark what is learnt
_ROLES = {
    **{role: role for role in ("system", "developer", "user", "assistant", "tool")},
    "human": "user",
    "gpt": "assistant",
    "model": "assistant",
    "observation": "tool",
}
# What other tools call a message's weight, and the label on a record of preference data.
_WEIGHTS = ("weight", "loss_weight", "train", "training", "loss")
_PREFERENCE_LABELS = ("label", "kto_tag")
_NEGATIVE = re.compile(r"false|no|0+(\.0*)?")  # as JSON, a table or pandas spells it
UNLEARNT = "unlearnt"
"""In a message: the spans of its content that are not to be learnt."""


class BadRecord(Exception):
    """A record cannot be trained on. The caller adds the file and line to the message."""


class Pair(NamedTuple):
    """A prompt and its completion. Only the completion is learnt."""

    prompt: str
    completion: str


class Chat(NamedTuple):
    """The assistant's turns are learnt, apart from those that have a "weight" of 0."""

    messages: list[Message]
    tools: Any = None
    options: Mapping[str, Any] | None = None  # further variables of the template


class RecordParser:
    """Turns records into a text, a `Pair` or a `Chat`.

    `renamed` is `recipe.columns`: it maps standard column names to those that the data uses.
    """

    def __init__(self, renamed: Mapping[str, str | None]) -> None:
        for meaning in renamed:
            if meaning not in _COLUMNS:
                raise Refusal(
                    f"recipe.columns.{meaning} is not a kind of column.\n"
                    + suggest(meaning, _COLUMNS, "recipe.columns.")
                )
        self.renamed = {meaning: normalised(n) for meaning, n in renamed.items() if n is not None}
        chosen = [layout for layout in _LAYOUTS if self.renamed.keys() & layout]
        self._layouts = chosen or _LAYOUTS
        self.warnings: list[str] = []  # on the records so far
        self.unseen = dict(self.renamed)  # the names that none of them has

    def is_header(self, names: Iterable[str]) -> bool:
        """Whether a row of a table has the names of all the columns of a layout."""
        plain = set(map(normalised, names))
        return self.renamed.get("input_ids", "input_ids") in plain or self._has_layout(plain)

    def _has_layout(self, names: set[str]) -> bool:
        plain = names | ({"messages"} if "conversations" in names else set())
        return any(plain >= {self.renamed.get(c, c) for c in each} for each in self._layouts)

    def tokens_in(
        self, record: Mapping[str, Any], vocabulary: int
    ) -> tuple[list[int], list[bool] | None] | None:
        """The `input_ids` of a record that has only those to train on, or is told to use them.

        With them comes which are learnt, or None if all are. Padding is taken out.
        """
        given = {normalised(name): value for name, value in record.items() if value is not None}
        if (name := self.renamed.get("input_ids", "input_ids")) not in given:
            return None
        if "input_ids" not in self.renamed and self._has_layout(set(given)):
            self._warn(
                "has text, which is trained on, and also input_ids. To use those, set "
                "recipe.columns.input_ids=input_ids."
            )
            return None
        self.unseen.pop("input_ids", None)
        ids = _integers(given, name)
        masks = {
            n: _integers(given, n, len(ids))
            for n in ("attention_mask", "labels", *_TOKEN_MASKS)
            if n in given
        }
        if ids and not 0 <= min(ids) <= max(ids) < vocabulary:
            raise BadRecord(
                f"its {name} run from {min(ids)} to {max(ids)}, and the model has {vocabulary} "
                "tokens.\nTokenise with the model's tokenizer."
            )
        kept = [
            n for n, is_real in enumerate(masks.pop("attention_mask", [1] * len(ids))) if is_real
        ]
        if (labels := masks.pop("labels", None)) is not None:
            if any(labels[n] not in (ids[n], IGNORED) for n in kept):
                raise BadRecord(
                    f"its labels are not its {name}, or {IGNORED}.\nLeave the shift to the loss."
                )
            masks["labels"] = [label != IGNORED for label in labels]
        learnt = [all(mask[n] for mask in masks.values()) for n in kept]
        if not all(learnt) and not any(learnt[1:]):
            raise BadRecord("none of its tokens is to be learnt.\nRemove it.")
        return [ids[n] for n in kept], None if all(learnt) else learnt

    def __call__(self, record: Mapping[str, Any], has_template: bool) -> str | Pair | Chat:
        given = {normalised(name): value for name, value in record.items() if value is not None}
        usual = {"messages": given["conversations"]} if "conversations" in given else {}
        taken = {*self.renamed, *self.renamed.values()}
        columns = {name: value for name, value in (usual | given).items() if name not in taken}
        columns |= {meaning: given[n] for meaning, n in self.renamed.items() if n in given}
        self.unseen = {meaning: n for meaning, n in self.unseen.items() if n not in given}
        found = [layout for layout in self._layouts if columns.keys() >= set(layout)]
        if not found:
            raise self._missing_columns(columns, list(given))
        if len(found) > 1:
            first, second = (" and ".join(layout) for layout in found[:2])
            self._warn(
                f"has {first}, which is trained on, and also {second}. To use that, "
                f"set recipe.columns.{found[1][0]} to its column."
            )
        for name in _PREFERENCE_LABELS if found[0] != ("text",) else ():
            if _NEGATIVE.fullmatch(label := normalised(columns.get(name))):
                raise BadRecord(
                    f"its {name} is {label}, which marks an answer that is not wanted, and it "
                    "would be learnt.\nKeep only the good records, or remove that column."
                )
        if "conversations" in given and (tools := from_cell(columns.get("tools"))):
            columns["tools"] = [_as_function(tool) for tool in tools]
        match found[0][0]:
            case "text":
                return text_in(columns, "text")
            case "prompt" if all(is_chat(columns[name]) for name in found[0]):
                prompt, completion = (messages_in(from_cell(columns[name])) for name in found[0])
                return _chat([*({**turn, "weight": 0} for turn in prompt), *completion], columns)
            case "prompt":
                if columns.get("system"):
                    self._warn("has a system column, which only a chat uses.")
                return Pair(text_in(columns, "prompt"), text_in(columns, "completion"))
            case "messages":
                return _chat(messages_in(from_cell(columns["messages"])), columns)
        return _alpaca(columns, has_template)

    def _warn(self, warning: str) -> None:
        if warning not in self.warnings:
            self.warnings.append(warning)

    def _missing_columns(self, columns: Mapping[str, Any], present: list[str]) -> BadRecord:
        begun = [layout for layout in self._layouts if columns.keys() & layout] or self._layouts
        needs = ", or ".join(" and ".join(self.renamed.get(c, c) for c in each) for each in begun)
        return BadRecord(
            f"it needs {needs}, and has {', '.join(present) or 'no values'}.\nFill it in, or name "
            "other columns, as in recipe.columns.prompt=question recipe.columns.completion=answer."
        )


def normalised(name: object) -> str:
    return str(name).strip().lower()


def text_in(columns: Mapping[str, Any], name: str) -> str:
    if not isinstance(value := columns.get(name, ""), str):
        raise BadRecord(f"its {name} is {value!r:.60}, which is not text.\nSave it as a string.")
    return value


def _integers(columns: Mapping[str, Any], name: str, length: int | None = None) -> list[int]:
    values = from_cell(columns[name])
    is_list = isinstance(values, list) and all(isinstance(each, int) for each in values)
    if not is_list or length not in (None, len(values)):
        wanted = (
            "whole numbers" if length is None else f"{length} whole numbers, one for each token"
        )
        raise BadRecord(f"its {name} is {values!r:.60}.\nGive a list of {wanted}.")
    return list(values)


def is_chat(value: Any) -> bool:
    is_in_cell = isinstance(value, str) and re.match(
        r"""\[\s*\{\s*["'](role|content|from)["']""", value
    )
    return isinstance(value, list) or bool(is_in_cell)


def from_cell(value: Any) -> Any:
    """A table has a list or a mapping in one cell: as JSON, or as pandas prints it."""
    try:
        return json.loads(value) if isinstance(value, str) and value else value
    except ValueError as error:
        with suppress(ValueError, SyntaxError, RecursionError, TypeError):
            return ast.literal_eval(value)
        raise BadRecord(
            f"{value!r:.60} is not JSON ({error}).\nWrite it with json.dumps."
        ) from None


def messages_in(turns: Any) -> list[Message]:
    if not (isinstance(turns, list) and all(isinstance(turn, dict) for turn in turns)):
        raise BadRecord(
            f"{turns!r:.60} is not a list of messages.\n"
            'Write [{"role": "user", "content": "..."}, {"role": "assistant", "content": "..."}].'
        )
    return list(map(_message, turns))


def _message(turn: Mapping[str, Any]) -> Message:
    message = {key: value for key, value in turn.items() if value is not None}
    role = message.pop("role", message.pop("from", None))
    content = message.pop("content", message.pop("value", "" if "tool_calls" in message else None))
    if role == "function_call":
        calls = from_cell(content)
        message["tool_calls"] = list(
            map(_as_function, calls if isinstance(calls, list) else [calls])
        )
        role, content = "assistant", ""
    if not _is_learnt(message):
        message["weight"] = 0
    if normalised(role) not in _ROLES:
        raise BadRecord(f"a message has the role {role!r}.\n{suggest(role, _ROLES)}")
    if isinstance(content, list) and all(map(_is_text_part, content)):
        ends = itertools.pairwise([0, *itertools.accumulate(len(part["text"]) for part in content)])
        if unlearnt := [at for at, part in zip(ends, content, strict=True) if not _is_learnt(part)]:
            message |= {"weight": 0} if len(unlearnt) == len(content) else {UNLEARNT: unlearnt}
        content = "".join(part["text"] for part in content)
    if not isinstance(content, str):
        raise BadRecord(f"a message of the {role} has {content!r:.60} as its content.\nGive text.")
    return {**message, "role": _ROLES[normalised(role)], "content": content}


def _is_learnt(message: Mapping[str, Any]) -> bool:
    """Whether a message, or a part of its content, has no weight of 0 or false."""
    for name in message.keys() & {"train_detail", "training_detail"}:
        raise BadRecord(
            f"a message has a {name}, which is not read.\n"
            'Give its content as parts, such as {"type": "text", "text": "...", "train": false}.'
        )
    given = {name: message[name] for name in _WEIGHTS if message.get(name) is not None}
    for name, value in given.items():
        if value not in (0, 1):
            raise BadRecord(f"a message has the {name} {value!r}.\nGive 0 or 1.")
    return all(given.values())


def _as_function(tool: Any) -> Any:
    """ShareGPT's files leave out the wrapper that chat templates expect."""
    is_bare = isinstance(tool, dict) and "function" not in tool
    return {"type": "function", "function": tool} if is_bare else tool


def _is_text_part(part: Any) -> bool:
    return isinstance(part, dict) and isinstance(part.get("text"), str)


def _chat(messages: list[Message], columns: Mapping[str, Any]) -> Chat:
    if not any(turn["role"] == "assistant" and turn.get("weight") != 0 for turn in messages):
        raise BadRecord("the assistant never speaks, or only with weight 0.\nRemove it.")
    return with_settings(messages, columns)


def with_settings(messages: list[Message], columns: Mapping[str, Any]) -> Chat:
    """The chat with its record's system prompt, tools, and variables for the template."""
    if (system := text_in(columns, "system")) and not (
        messages and messages[0]["role"] == "system"
    ):
        messages = [{"role": "system", "content": system}, *messages]
    if not isinstance(options := from_cell(columns.get("chat_template_kwargs")) or {}, dict):
        raise BadRecord(f"its chat_template_kwargs are {options!r:.60}.\nGive an object.")
    return Chat(messages, from_cell(columns.get("tools")) or None, options)


def _alpaca(columns: Mapping[str, Any], has_template: bool) -> Pair | Chat:
    instruction, extra, output = (text_in(columns, n) for n in ("instruction", "input", "output"))
    if columns.get("history"):
        raise BadRecord("it has a history, which is not read.\nWrite the whole chat as messages.")
    if has_template:
        asked = "\n\n".join(filter(None, [instruction, extra]))
        turns = [{"role": "user", "content": asked}, {"role": "assistant", "content": output}]
        return _chat(turns, columns)
    sections = [text_in(columns, "system"), f"### Instruction:\n{instruction}"]
    sections += [extra and f"### Input:\n{extra}", "### Response:\n"]
    return Pair("\n\n".join(filter(None, sections)), output)
