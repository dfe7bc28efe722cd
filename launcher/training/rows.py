"""What `gather` gives: the rows of a whole global batch, with one micro-batch's rows live.

Every micro-batch then computes the same coupled loss, and the usual weights add up to one. Each
gets the gradient of its own rows alone, so that gradient is divided by the micro-batch's share.
Where ranks have several micro-batches, a first round of passes without gradients collects the rows.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from launcher.base.errors import Failure
from launcher.data.sources import MicroBatch
from launcher.distributed.world import World
from launcher.gathering import answering

Tensors = tuple[Tensor, ...]
COLLECTED = object()
"""In place of the result of a loss that was called only for its rows."""


class NeedsCollecting(BaseException):
    """A pass has come to `gather` before the rows were collected. No model can swallow it."""


class _Collected(BaseException):
    """Ends a pass that has given its rows."""


class Rows:
    """Answers `gather` in the passes over one global batch of `samples` samples.

    With `is_one_pass`, no rank has more than one, so the rows are exchanged in the middle of it.
    """

    def __init__(self, data: World, samples: int, is_one_pass: bool) -> None:
        self._data, self._samples, self._is_one_pass = data, samples, is_one_pass
        self._mine: list[tuple[MicroBatch, Tensors]] = []
        self._table: Tensors | None = None
        self._is_collecting = self._has_answered = False
        self._is_first_pass = True

    @property
    def may_restart(self) -> bool:
        """Whether the next pass may turn out to need the rows, and so be run again."""
        return self._is_first_pass and not self._is_one_pass

    def collect(self, micros: Sequence[MicroBatch], run: Callable[[MicroBatch], Any]) -> None:
        """Get the rows from a pass over each micro-batch. All ranks must call it."""
        self._is_collecting = True
        for micro in micros:
            run(micro)
        self._is_collecting = False
        self._table = self._exchange()

    def call(self, loss: Callable[[], Any], micro: MicroBatch, share: float) -> Any:
        """The loss's result, or `COLLECTED`. `share` is the micro-batch's of the whole weight."""
        self._has_answered = False
        try:
            with answering(partial(_answer, self, micro, share)):
                return loss()
        except _Collected:
            return COLLECTED
        finally:
            self._is_first_pass = False

    def answer(self, micro: MicroBatch, share: float, rows: Tensors) -> Tensors:
        self._check(micro, rows)
        if self._is_one_pass and self._data.size == 1 and micro.samples == self._samples:
            return rows
        if self._table is None:
            if not (self._is_collecting or self._is_one_pass):
                raise NeedsCollecting if self._is_first_pass else _unlike()
            if micro.samples:  # a filler's rows are another pass's
                self._mine.append((micro, tuple(tensor.detach() for tensor in rows)))
            if self._is_collecting:
                raise _Collected
            self._table = self._exchange()
        if [_form(tensor) for tensor in self._table or ()] != list(map(_form, rows)):
            raise _unlike()
        assert self._table
        return tuple(map(partial(_with_live_rows, micro.offset, share or 1.0), self._table, rows))

    def _check(self, micro: MicroBatch, rows: Tensors) -> None:
        if self._has_answered:
            raise Failure("the loss calls gather() twice.\nPass all the tensors to one call.")
        self._has_answered = True
        if micro.counts:
            raise Failure(
                "the loss calls gather(), and weight() gives a mapping.\nGather what the means "
                "are over, compute them on the whole batch, and leave weight() out."
            )
        for tensor in rows:
            if not (isinstance(tensor, Tensor) and tensor.ndim):
                raise Failure(f"gather() takes tensors of rows, and was given {tensor!r:.60}.")
            if micro.samples and len(tensor) != micro.samples:
                raise Failure(
                    f"gather() was given {len(tensor)} rows for {micro.samples} samples.\n"
                    "Give it one row per sample, and each view of a sample as a tensor of its own."
                )

    def _exchange(self) -> Tensors | None:
        forms = [(micro.samples, list(map(_form, rows))) for micro, rows in self._mine]
        forms = [form for each in self._data.gather(forms) for form in each]
        if not forms:  # the loss has not called `gather` on this step
            return None
        if any(form != forms[0][1] for _, form in forms):
            raise _unlike()
        if sum(samples for samples, _ in forms) != self._samples:
            raise Failure(
                "gather() lacks some rows of the batch: a micro-batch has weight 0, or its loss "
                "did not call it.\nCall it in every pass, and have weight() give more than 0."
            )
        table = []
        for column, (shape, dtype) in enumerate(forms[0][1]):
            whole = torch.zeros(self._samples, *shape, dtype=dtype, device=self._data.device)
            for micro, rows in self._mine:
                whole[micro.offset : micro.offset + micro.samples] = rows[column]
            table.append(self._data.union(whole))
        self._mine.clear()
        return tuple(table)


_answer = torch.compiler.disable(Rows.answer)


def _form(rows: Tensor) -> tuple[tuple[int, ...], torch.dtype]:
    return tuple(rows.shape[1:]), rows.dtype


def _unlike() -> Failure:
    return Failure(
        "gather() is given other tensors, or rows of another shape, from one micro-batch to the "
        "next.\nCall it alike in every pass, and pad the rows to a fixed length."
    )


def _with_live_rows(offset: int, share: float, whole: Tensor, rows: Tensor) -> Tensor:
    if rows.requires_grad:
        rows = rows.view_as(rows)  # other uses of the tensor keep their gradient
        rows.register_hook(lambda gradient: None if gradient is None else gradient / share)
    whole = whole.to(rows.device)
    return torch.cat([whole[:offset], rows, whole[offset + len(rows) :]])
