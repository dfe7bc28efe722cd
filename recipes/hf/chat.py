"""A chat in the model's own template, and the stretches of it that the assistant writes."""

import json
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

from .layouts import Chat, Message, Unusable

Span = tuple[int, int]  # of characters
_MARKER = "\ue000marker\ue001"  # in a private-use area, so that no real text has it


def shared_length(first: Sequence[Any], second: Sequence[Any]) -> int:
    """The length of the beginning that two sequences have in common."""
    differences = (n for n, (a, b) in enumerate(zip(first, second, strict=False)) if a != b)
    return next(differences, min(len(first), len(second)))


class Rendering:
    """Few templates say which text is the assistant's, so it is found by rendering variations."""

    def __init__(self, tokenizer: Any, stops: tuple[str, ...], chat: Chat) -> None:
        """`stops` has the tokenizer's special tokens."""
        self._tokenizer, self._stops, self._chat = tokenizer, stops, chat
        # OpenAI's files have a call's arguments as JSON text, which most templates would quote.
        with suppress(Unusable, ValueError, KeyError, TypeError):
            if any("tool_calls" in message for message in chat.messages):
                self._render(parsed := list(map(_with_parsed_arguments, chat.messages)))
                self._chat = chat._replace(messages=parsed)
        messages = self._chat.messages
        self.text = self._render(messages)
        bare = [{k: v for k, v in message.items() if k != "tool_calls"} for message in messages]
        if any(message.get("tool_calls") for message in messages) and self._shows_as(bare):
            raise Unusable(
                "it has tool calls, and the model's chat template leaves those out.\n"
                "Give a template that has them, with recipe.chat_template=FILE."
            )

    def _shows_as(self, messages: list[Message]) -> bool:
        with suppress(Unusable):
            return self._render(messages) == self.text
        return False

    def remarks(self, spans: Sequence[Span]) -> list[str]:
        """What the user would not expect of this template."""
        remarks = [
            f"has {message['role']} messages that the chat template changes or leaves out."
            for message in self._chat.messages
            if message["content"].strip() not in self.text and message["role"] != "tool"
        ]
        if not all(self.text[start:end].endswith(self._stops) for start, end in spans):
            remarks.append(
                "has turns that the chat template ends with no special token, so the model may "
                "not learn to stop."
            )
        return remarks

    def spans(self) -> list[Span]:
        """From where the template's generation prompt ends to the token that ends the turn."""
        return [
            self._by_prefix(number) or self._by_marker(number)
            for number, message in enumerate(self._chat.messages)
            if message["role"] == "assistant" and message.get("weight") != 0
        ]

    def _render(self, messages: list[Message], prompting: bool = False) -> str:
        try:
            text: str = self._tokenizer.apply_chat_template(
                messages, tools=self._chat.tools, tokenize=False, add_generation_prompt=prompting
            )
        except Exception as error:  # a template is a program, and may raise anything
            raise Unusable(
                f"the model's chat template rejects it: {error}\n"
                "Change the chat, or give another template with recipe.chat_template=FILE."
            ) from None
        return text

    def _prompt_for(self, number: int) -> int | None:
        """The length of the text from which the model would write a turn, if ours begins so."""
        prompt = number and self._render(self._chat.messages[:number], prompting=True)
        return len(prompt) if prompt and self.text.startswith(prompt) else None

    def _by_prefix(self, number: int) -> Span | None:
        start, closed = self._prompt_for(number), self._render(self._chat.messages[: number + 1])
        if start is None or len(closed) <= start or not self.text.startswith(closed):
            return None
        if closed == self._render(self._chat.messages[: number + 1], prompting=True):
            return None  # it may end in the next turn's heading
        # Generation stops at the special token, so the line feed after that is the template's.
        if closed.rstrip().endswith(self._stops):
            return start, len(closed.rstrip())
        # Some templates have none, and the model stops at the one that opens the next turn.
        opening = [stop for stop in self._stops if self.text.startswith(stop, len(closed))]
        return start, len(closed) + max(map(len, opening), default=0)

    def _by_marker(self, number: int) -> Span:
        """For templates that write a turn differently once another follows it."""
        messages, marked = list(self._chat.messages), {"role": "assistant", "content": _MARKER}
        messages[number] = marked
        before, is_shown, after = self._render(messages).partition(_MARKER)
        if not is_shown:
            raise Unusable(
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
        return min(start, prompt or start), end + min(stops, default=len(closing))


def _with_parsed_arguments(message: Message) -> Message:
    def parsed(call: dict[str, Any]) -> dict[str, Any]:
        if not isinstance(arguments := call["function"]["arguments"], str):
            return call
        return {**call, "function": {**call["function"], "arguments": json.loads(arguments)}}

    calls = message.get("tool_calls")
    return {**message, "tool_calls": list(map(parsed, calls))} if calls else message
