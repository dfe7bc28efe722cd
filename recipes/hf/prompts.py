"""Interpret a record as a prompt, or as a prompt with a chosen and a rejected answer."""

import re
from collections.abc import Iterable, Mapping
from typing import Any

from launcher import Refusal
from launcher.plugins import suggest

from .chat import shared_length
from .layouts import (
    BadRecord,
    Chat,
    Message,
    Pair,
    from_cell,
    is_chat,
    messages_in,
    normalised,
    text_in,
    with_settings,
)
from .tokens import Encoder

# Where the common data sets have their prompt. Under any name but the first, a text is a question
# that is put to the model in its chat template, if it has one.
_PROMPTS = ("prompt", "conversations", "messages", "question", "problem", "instruction", "input")


class PromptParser:
    """`renamed` is `recipe.columns`, and `answers` has the columns that a record needs besides."""

    def __init__(self, renamed: Mapping[str, str | None], answers: tuple[str, ...]) -> None:
        known = ("prompt", "system", *answers)
        for meaning in (meaning for meaning in renamed if meaning not in known):
            raise Refusal(
                f"recipe.columns.{meaning} is not a kind of column.\n"
                + suggest(meaning, known, "recipe.columns.")
            )
        self.renamed = {meaning: normalised(n) for meaning, n in renamed.items() if n is not None}
        self._answers = answers

    def is_header(self, names: Iterable[str]) -> bool:
        plain = set(map(normalised, names))
        if self._answers:
            return plain >= {self.renamed.get(name, name) for name in self._answers}
        return not plain.isdisjoint([self.renamed.get("prompt"), *_PROMPTS])

    def columns(self, record: Mapping[str, Any]) -> dict[str, Any]:
        given = {normalised(name): value for name, value in record.items() if value is not None}
        needed = {self.renamed.get(name, name) for name in self._answers}
        needed |= {self.renamed["prompt"]} if "prompt" in self.renamed else set()
        if not (self._answers or needed or given.keys() & set(_PROMPTS)):
            needed = {"prompt"}
        if missing := sorted(needed - given.keys()):
            raise BadRecord(
                f"it needs {' and '.join(missing)}, and has {', '.join(given) or 'no values'}.\n"
                "Fill it in, or name other columns, as in recipe.columns.prompt=query."
            )
        others = {name: value for name, value in given.items() if name not in self.renamed.values()}
        return others | {meaning: given[n] for meaning, n in self.renamed.items() if n in given}

    def prompt(self, columns: Mapping[str, Any], has_template: bool) -> str | list[Message] | None:
        if (name := next((name for name in _PROMPTS if columns.get(name)), None)) is None:
            return None
        if columns.get("history"):
            raise BadRecord("it has a history, which is not read.\nWrite the prompt as messages.")
        if is_chat(columns[name]):
            return messages_in(from_cell(columns[name]))
        parts = (name, "input") if name == "instruction" else (name,)
        text = "\n\n".join(filter(None, (text_in(columns, each) for each in parts)))
        is_question = name != "prompt" or self.renamed.get("prompt", "prompt") != "prompt"
        if has_template and (is_question or columns.get("system")):
            return [{"role": "user", "content": text}]
        return "\n\n".join(filter(None, [text_in(columns, "system"), text]))


def prompt_of(record: Mapping[str, Any], parser: PromptParser, encoder: Encoder) -> dict[str, Any]:
    """The prompt's tokens, and what the reward functions are told of it."""
    columns = parser.columns(record)
    prompt = parser.prompt(columns, bool(encoder.tokenizer.chat_template)) or ""
    if isinstance(prompt, list):
        _check_awaits_answer(prompt)
    whole = with_settings(prompt, columns) if isinstance(prompt, list) else prompt
    if not prompt or not (ids := encoder.prompt(whole)):
        raise BadRecord("its prompt is empty.\nRemove it.")
    others = {name: value for name, value in record.items() if normalised(name) != "prompt"}
    shown = whole.messages if isinstance(whole, Chat) else whole
    return {"ids": [ids], "prompt": shown, "columns": others}


def preference_of(
    record: Mapping[str, Any], parser: PromptParser, encoder: Encoder
) -> dict[str, Any]:
    """The tokens of the prompt with each answer, and the place at which the answers `start`."""
    columns = parser.columns(record)
    prompt = parser.prompt(columns, bool(encoder.tokenizer.chat_template))
    answers = [_answer(columns, name) for name in ("chosen", "rejected")]
    if isinstance(prompt, list) or any(isinstance(answer, list) for answer in answers):
        turns, *chats = _as_chats(prompt, answers)
        asked = encoder.prompt(with_settings(turns, columns))
        ids = [encoder.chat(with_settings(chat, columns)).ids for chat in chats]
    else:
        text, *texts = _as_texts(prompt, list(map(str, answers)), text_in(columns, "system"))
        asked = encoder.prompt(text)
        ids = [encoder.pair(Pair("", text)).ids for text in texts]
    # A prompt's last token may merge with an answer's first. Nothing predicts the very first.
    start = max(1, min(shared_length(asked, each) for each in ids))
    if any(len(each) <= start for each in ids):
        raise BadRecord("an answer has no token after the prompt.\nRemove it.")
    return {"ids": ids, "start": start}


def _answer(columns: Mapping[str, Any], name: str) -> str | list[Message]:
    if isinstance(value := columns[name], dict):  # one message, as in ShareGPT's layout
        return messages_in([value])
    return messages_in(from_cell(value)) if is_chat(value) else text_in(columns, name)


def _check_awaits_answer(turns: list[Message]) -> None:
    if turns and turns[-1]["role"] == "assistant":
        raise BadRecord(
            "its prompt ends with the assistant's turn.\n"
            "Take that out, or name another column with recipe.columns.prompt."
        )


def _as_texts(prompt: str | None, answers: list[str], system: str) -> list[str]:
    """The prompt, and the whole text with each answer. Answers may repeat the prompt."""
    if prompt is not None:
        is_repeated = len(prompt.split()) > 1 and all(each.startswith(prompt) for each in answers)
        return [prompt, *(each if is_repeated else prompt + each for each in answers)]
    shared = answers[0][: shared_length(*answers)]
    if not re.search(r"\w\W", shared):
        raise BadRecord(
            "it has no prompt, and its answers do not begin with one.\n"
            "Name its column, as in recipe.columns.prompt=query."
        )
    opening = system and f"{system}\n\n"
    return [opening + text for text in (shared.removesuffix(" "), *answers)]


def _as_chats(
    prompt: str | list[Message] | None, answers: list[str | list[Message]]
) -> list[list[Message]]:
    """The prompt's turns, and the whole chat with each answer. Answers may repeat the prompt."""
    chats = [[{"role": "assistant", "content": a}] if isinstance(a, str) else a for a in answers]
    if not all(chat and chat[-1]["role"] == "assistant" for chat in chats):
        raise BadRecord("an answer does not end with the assistant's turn.\nRemove it.")
    turns = [{"role": "user", "content": prompt}] if isinstance(prompt, str) else prompt or []
    if all(chat[0]["role"] == "assistant" for chat in chats):
        _check_awaits_answer(turns)
        chats = [[*turns, *chat] for chat in chats]
    else:
        turns = chats[0][: min(shared_length(*chats), *(len(chat) - 1 for chat in chats))]
    if not any(turn["role"] == "user" for turn in turns):
        raise BadRecord(
            "it has no prompt that both answers follow.\nGive a prompt, or begin both chats with "
            "the same turn of the user."
        )
    return [turns, *chats]
