"""Render a chat with the model's template, and find the spans that the assistant writes."""

import json
from collections.abc import Sequence
from contextlib import suppress
from functools import cached_property
from typing import Any

from .layouts import UNLEARNT, BadRecord, Chat, Message

Span = tuple[int, int]  # of characters
_MARKER = "\ue000marker\ue001"  # in a private-use area, so that no real text has it
_REASONING = ("reasoning_content", "reasoning", "thinking")  # each template reads one of these
_QUESTION = {"role": "user", "content": "?"}


def shared_length(first: Sequence[Any], second: Sequence[Any]) -> int:
    """The length of the beginning that two sequences have in common."""
    differences = (n for n, (a, b) in enumerate(zip(first, second, strict=False)) if a != b)
    return next(differences, min(len(first), len(second)))


class RenderedChat:
    """One chat as `text`, with the `spans` of characters to train on.

    Few templates mark the assistant's text, so it is found by rendering variations of the chat and
    comparing them.
    """

    def __init__(self, tokenizer: Any, stops: tuple[str, ...], chat: Chat) -> None:
        """`stops` has the tokenizer's special tokens."""
        self._tokenizer, self._stops, self._chat = tokenizer, stops, chat
        # `spans` fills this with the special token that ends each learnt turn.
        self.turn_ends: list[str | None] = []
        # OpenAI's files have a call's arguments as JSON text, which most templates would quote.
        with suppress(BadRecord, ValueError, KeyError, TypeError):
            if any("tool_calls" in message for message in chat.messages):
                self._render(parsed := list(map(_with_parsed_arguments, chat.messages)))
                self._chat = chat._replace(messages=parsed)
        self.text = self._render(self._chat.messages)
        self._show_reasoning()
        messages = self._chat.messages
        bare = [{k: v for k, v in message.items() if k != "tool_calls"} for message in messages]
        if any(message.get("tool_calls") for message in messages) and self._shows_as(bare):
            raise BadRecord(
                "it has tool calls, and the model's chat template leaves those out.\n"
                "Give a template that has them, with recipe.chat_template=FILE."
            )

    def as_prompt(self) -> str:
        """The text from which the model writes the next turn."""
        return self._render(self._chat.messages, prompting=True)

    def _show_reasoning(self) -> None:
        """Make sure that the last exchange's reasoning is rendered.

        Templates drop the reasoning of earlier exchanges on purpose.
        """
        messages = self._chat.messages
        asked = max((n for n, each in enumerate(messages) if each["role"] == "user"), default=-1)
        last = [text for text in map(_reasoning_of, messages[asked + 1 :]) if text.strip()]
        if not last or last[-1].strip() in self.text:
            return
        renamed = [
            {**each, **dict.fromkeys(_REASONING, text)} if (text := _reasoning_of(each)) else each
            for each in messages
        ]
        self._chat, self.text = self._chat._replace(messages=renamed), self._render(renamed)
        if last[-1].strip() not in self.text:
            raise BadRecord(
                "it has reasoning_content, and the model's chat template leaves that out.\nGive a "
                "template that has it, with recipe.chat_template=FILE, or remove the field."
            )

    def _shows_as(self, messages: list[Message]) -> bool:
        with suppress(BadRecord):
            return self._render(messages) == self.text
        return False

    def warnings(self) -> list[str]:
        """Warnings about messages that the template drops, and turns with no end token."""
        warnings = [
            f"has {message['role']} messages that the chat template changes or leaves out."
            for message in self._chat.messages
            if message["content"].strip() not in self.text and message["role"] != "tool"
        ]
        if None in self.turn_ends:
            warnings.append(
                "has turns that the chat template ends with no special token, so the model may "
                "not learn to stop."
            )
        return warnings

    def spans(self) -> list[Span]:
        """From where the template's generation prompt ends to the token that ends the turn.

        Where the next role's token does that, the text gains one after the last turn.
        """
        messages, spans = self._chat.messages, []
        for number, message in enumerate(messages):
            if message["role"] == "assistant" and message.get("weight") != 0:
                start, end = self._by_prefix(number) or self._by_marker(number)
                if number == len(messages) - 1 and not self._closes_turns:
                    end = self._close_last_turn(end)
                ending = [stop for stop in self._stops if self.text.endswith(stop, start, end)]
                self.turn_ends.append(max(ending, key=len, default=None))
                spans += self._without_masked_parts((start, end), message)
        return spans

    @cached_property
    def _always_prompts(self) -> bool:
        with suppress(BadRecord):
            return self._render([_QUESTION]) == self._render([_QUESTION], prompting=True)
        return False

    @cached_property
    def _closes_turns(self) -> bool:
        """Whether the template ends an answer with a special token of the answer's own."""
        with suppress(BadRecord):
            answered = self._render([_QUESTION, {"role": "assistant", "content": _MARKER}])
            return any(stop in answered.partition(_MARKER)[2] for stop in self._stops)
        return True

    def _stop_at(self, text: str, place: int) -> str:
        return max(
            (stop for stop in self._stops if text.startswith(stop, place)), key=len, default=""
        )

    def _close_last_turn(self, end: int) -> int:
        calls = self._chat.messages[-1].get("tool_calls")
        with suppress(BadRecord):
            following = {**_QUESTION, "role": "tool"} if calls else _QUESTION
            if (longer := self._render([*self._chat.messages, following])).startswith(self.text):
                self.text += self._stop_at(longer, len(self.text))
                return len(self.text)
        return end

    def _without_masked_parts(self, span: Span, message: Message) -> list[Span]:
        if UNLEARNT not in message:
            return [span]
        content = message["content"]
        if (found := self.text.find(content.strip(), *span)) < 0:
            raise BadRecord(
                "a part of a message is not to be learnt, and the chat template changes that "
                "message.\nMake the part a message of its own."
            )
        origin = found - (len(content) - len(content.lstrip()))
        edges = [span[0], *(origin + edge for part in message[UNLEARNT] for edge in part), span[1]]
        return [(a, b) for a, b in zip(edges[::2], edges[1::2], strict=True) if a < b]

    def _render(self, messages: list[Message], prompting: bool = False) -> str:
        try:
            text: str = self._tokenizer.apply_chat_template(
                messages,
                **{"tools": self._chat.tools, **(self._chat.options or {})},
                tokenize=False,
                add_generation_prompt=prompting,
            )
        except Exception as error:  # a template is a program, and may raise anything
            raise BadRecord(
                f"the model's chat template rejects it: {error}\n"
                "Change the chat, or give another template with recipe.chat_template=FILE."
            ) from None
        return text

    def _prompt_for(self, number: int) -> int | None:
        """The length of the text from which the model would write a turn, if ours begins so."""
        prompt = number and self._render(self._chat.messages[:number], prompting=True)
        return len(prompt) if prompt and self.text.startswith(prompt) else None

    def _by_prefix(self, number: int) -> Span | None:
        """A turn's span, by rendering the chat up to it. None if that is no prefix of `text`."""
        start, closed = self._prompt_for(number), self._render(self._chat.messages[: number + 1])
        if start is None or len(closed) <= start or not self.text.startswith(closed):
            return None
        if self._always_prompts:
            return None  # it ends in the next turn's heading
        # Generation stops at the special token, so the line feed after that is the template's.
        if self._closes_turns and closed.rstrip().endswith(self._stops):
            return start, len(closed.rstrip())
        # Some templates have none, and the model stops at the one that opens the next turn.
        return start, len(closed) + len(self._stop_at(self.text, len(closed)))

    def _by_marker(self, number: int) -> Span:
        """A turn's span, by rendering a marker in its place.

        This is for templates that write a turn differently once another follows it.
        """
        messages, marked = list(self._chat.messages), {"role": "assistant", "content": _MARKER}
        messages[number] = marked
        before, is_shown, after = self._render(messages).partition(_MARKER)
        if not is_shown:
            raise BadRecord(
                "the model's chat template leaves out what the assistant says.\n"
                "Give another with recipe.chat_template=FILE."
            )
        start = shared_length(before, self.text)
        end = len(self.text) - shared_length(after[::-1], self.text[start:][::-1])
        # What follows the content belongs to the turn as far as it would in a chat's last one.
        last = self._render([*messages[:number], marked]).partition(_MARKER)[2]
        closing = last[: shared_length(last, self.text[end:])]
        stops = [closing.index(stop) + len(stop) for stop in self._stops if stop in closing]
        prompt = self._prompt_for(number)
        end += min(stops, default=len(closing) + len(self._stop_at(self.text, end + len(closing))))
        return (start := min(start, prompt or start)), self._before_result(number, start, end)

    def _before_result(self, number: int, start: int, end: int) -> int:
        """A template may put a tool's result inside the turn, and the model stops before that."""
        messages = list(self._chat.messages)
        if [each["role"] for each in messages[number + 1 : number + 2]] != ["tool"]:
            return end
        messages[number + 1] = {**messages[number + 1], "content": _MARKER}
        if (result := shared_length(self._render(messages), self.text)) >= end:
            return end
        found = ((self.text.rfind(stop, start, result), len(stop)) for stop in self._stops)
        return max((place + length for place, length in found if place >= 0), default=result)


def _reasoning_of(message: Message) -> str:
    return next((message[key] for key in _REASONING if isinstance(message.get(key), str)), "")


def _with_parsed_arguments(message: Message) -> Message:
    def parsed(call: dict[str, Any]) -> dict[str, Any]:
        if not isinstance(arguments := call["function"]["arguments"], str):
            return call
        return {**call, "function": {**call["function"], "arguments": json.loads(arguments)}}

    calls = message.get("tool_calls")
    return {**message, "tool_calls": list(map(parsed, calls))} if calls else message
