"""Tokenise texts, pairs and chats, with a loss mask. Each is tokenised whole, as in inference."""

import itertools
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import cached_property
from typing import Any, NamedTuple

from .chat import RenderedChat, Span, shared_length
from .layouts import BadRecord, Chat, Pair

_PIECE = 1 << 16  # characters of plain text that are tokenised at once
_MARGIN = 1 << 11  # on either side of them, since a token depends on its neighbours
_LONGEST_TOKEN = 256  # in characters


class Example(NamedTuple):
    """Tokens, and for each whether the model is to learn to predict it."""

    ids: list[int]
    learnt: list[bool]


class Encoder:
    """Tokenises examples, adding start and end tokens only where the text lacks them."""

    def __init__(self, load_tokenizer: Callable[[], Any], context: int = 0) -> None:
        self._load_tokenizer = load_tokenizer  # which data that is all tokens does not need
        # Past this, a pair or a chat is too long whatever follows, and could exhaust the memory.
        self._max_characters = max(1 << 20, _LONGEST_TOKEN * context)
        self.warnings: dict[str, None] = {}  # on the examples so far
        self.turn_ends: dict[str, None] = {}  # the tokens at which they teach the model to stop

    @cached_property
    def tokenizer(self) -> Any:
        return self._load_tokenizer()

    @cached_property
    def _opening(self) -> list[int]:
        marked, (first, *_) = self.tokenizer("a")["input_ids"], self._ids("a") or [-1]
        return list(marked[: marked.index(first)]) if first in marked else []

    @cached_property
    def _stops(self) -> tuple[str, ...]:
        return tuple(token for token in self.tokenizer.get_added_vocab() if token.strip())

    def pair(self, pair: Pair) -> Example:
        text = pair.prompt + pair.completion
        ids, learnt = self._marked(text, [(len(pair.prompt), len(text))])
        opening = self._opening_for(ids)
        closing = self._closing_for(text)
        return Example(
            opening + ids + closing, [False] * len(opening) + learnt + [True] * len(closing)
        )

    def prompt(self, prompt: str | Chat) -> list[int]:
        """The tokens from which the model is to go on."""
        if isinstance(prompt, Chat):
            return self._marked(self._rendered(prompt).as_prompt(), []).ids
        ids = self._marked(prompt, []).ids
        return self._opening_for(ids) + ids

    def _rendered(self, chat: Chat) -> RenderedChat:
        if not self.tokenizer.chat_template:
            raise BadRecord(
                "it is a chat, and the model has no chat template.\n"
                "Use an instruction model, or give a Jinja file with recipe.chat_template=FILE."
            )
        return RenderedChat(self.tokenizer, self._stops, chat)

    def chat(self, chat: Chat) -> Example:
        rendering = self._rendered(chat)
        spans = rendering.spans()
        self.warnings |= dict.fromkeys(rendering.warnings())
        self.turn_ends |= dict.fromkeys(filter(None, rendering.turn_ends))
        return self._marked(rendering.text, spans)

    def text(self, text: str) -> Iterable[int]:
        """The tokens of a record's text, which may be too long to tokenise at once."""
        if len(text) <= _PIECE:
            return self.pair(Pair("", text)).ids
        _check_characters(text)
        chunks = (text[start : start + _PIECE] for start in range(0, len(text), _PIECE))
        return itertools.chain(self.stream(chunks), self._closing_for(text))

    def _closing_for(self, text: str) -> list[int]:
        end = self.tokenizer.eos_token
        return [self.tokenizer.eos_token_id] if end and not text.rstrip().endswith(end) else []

    def stream(self, chunks: Iterable[str]) -> Iterator[int]:
        """The tokens of a text of any length, with no end-of-text token."""
        ids = self._pieces(chunks) if self.tokenizer.is_fast else self._ids("".join(chunks))
        ids = iter(ids)
        first = list(itertools.islice(ids, len(self._opening)))
        return itertools.chain(self._opening_for(first), first, ids)

    def _opening_for(self, ids: list[int]) -> list[int]:
        return [] if ids[: len(self._opening)] == self._opening else self._opening

    def _ids(self, text: str) -> list[int]:
        ids: list[int] = self.tokenizer(text, add_special_tokens=False, verbose=False)["input_ids"]
        return ids

    def _with_offsets(self, text: str) -> list[tuple[int, Span]]:
        options = {"add_special_tokens": False, "return_offsets_mapping": True, "verbose": False}
        encoded = self.tokenizer(text, **options)
        return list(zip(encoded["input_ids"], encoded["offset_mapping"], strict=True))

    def _marked(self, text: str, spans: Sequence[Span]) -> Example:
        """A token is learnt if any of its characters is in a span."""
        _check_characters(text)
        text = text[: self._max_characters]
        if self.tokenizer.is_fast:
            placed = self._with_offsets(text)
            # A token of spaces alone may be given no width, and then stands at their end.
            learnt = [
                any(a < end and min(at, end - 1) < b for a, b in spans) for _, (at, end) in placed
            ]
            return Example([token for token, _ in placed], learnt)
        ids = self._ids(text)  # this kind of tokenizer cannot say where its tokens are
        counts = [[shared_length(ids, self._ids(text[:n])) for n in span] for span in spans]
        return Example(ids, [any(a <= place < b for a, b in counts) for place in range(len(ids))])

    def _pieces(self, chunks: Iterable[str]) -> Iterator[int]:
        text, done = "", 0  # the tokens that end within the first `done` characters have been given
        for chunk in chunks:
            text += chunk
            while len(text) > (limit := done + _PIECE) + _MARGIN:
                placed = self._with_offsets(text[: limit + _MARGIN])
                yield from (t for t, (_, end) in placed if (done or -1) < end <= limit)
                text, done = text[limit - _MARGIN :], _MARGIN
        yield from (token for token, (_, end) in self._with_offsets(text) if (done or -1) < end)


def _check_characters(text: str) -> None:
    if half := re.search("[\ud800-\udfff]", text):
        raise BadRecord(f"it has {half[0]!r}, which is half of a character.\nRemove that.")


def windows(ids: Iterable[int], context: int) -> Iterator[Example]:
    """Windows that overlap by one token, so that every token after the first is learnt once."""
    stream = iter(ids)
    window = list(itertools.islice(stream, 1))
    while len(window := window[-1:] + list(itertools.islice(stream, context - 1))) > 1:
        yield Example(window, [True] * len(window))
