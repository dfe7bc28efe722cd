"""A chat in the model's own template, and the stretches of it that the assistant writes."""

from collections.abc import Sequence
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

    def __init__(self, tokenizer: Any, chat: Chat) -> None:
        self._tokenizer, self._chat = tokenizer, chat
        self.text = self._render(chat.messages)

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
        # Generation stops at the special token, so the line feed after that is the template's.
        has_stop = closed.rstrip().endswith(self._stops())
        return start, len(closed.rstrip() if has_stop else closed)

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
        stops = [closing.index(stop) + len(stop) for stop in self._stops() if stop in closing]
        prompt = self._prompt_for(number)
        return min(start, prompt or start), end + min(stops, default=len(closing))

    def _stops(self) -> tuple[str, ...]:
        return tuple(token for token in self._tokenizer.get_added_vocab() if token.strip())
