"""What `gather` gives: the rows of a whole global batch, with one micro-batch's rows live.

Where ranks have several micro-batches, a first round of passes without gradients collects the rows.
`GatherGradient` decides what flows back into the live ones.
"""

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from launcher.base.errors import Failure
from launcher.base.notices import notice
from launcher.data.sources import MicroBatch
from launcher.distributed.world import World
from launcher.gathering import answering
from launcher.training.gather_gradient import GatherGradient

Tensors = tuple[Tensor, ...]
_ROUNDING = 1e-5  # of a gradient in fp32
COLLECTED = object()
"""In place of the result of a loss that was called only for its rows."""


class GatherCacheMiss(BaseException):
    """A pass has come to `gather` before the rows were collected. No model can swallow it."""


class _Collected(BaseException):
    """Ends a pass that has given its rows."""


class GatherCache:
    """Answers `gather` in the passes over one global batch of `samples` samples.

    With `is_one_pass`, no rank has more than one, so the rows are exchanged in the middle of it.
    """

    def __init__(self, data: World, samples: int, is_one_pass: bool) -> None:
        self._data, self._samples, self._is_one_pass = data, samples, is_one_pass
        self._local: list[tuple[MicroBatch, Tensors]] = []
        self._table: Tensors | None = None
        self._gradients: dict[int, GatherGradient] = {}  # by the tensor's place in the call
        self._is_collecting = self._has_answered = self._is_in_loss = False
        self._is_first_pass = True

    @property
    def may_repeat(self) -> bool:
        """Whether the next pass may have to be run again."""
        return not (self._is_one_pass and self._data.size == 1)

    def collect(self, micros: Sequence[MicroBatch], run: Callable[[MicroBatch], Any]) -> None:
        """Get the rows from a pass over each micro-batch. All ranks must call it."""
        self._is_collecting = True
        for micro in micros:
            run(micro)
        self._is_collecting = False
        self._table = self._exchange()

    def call(self, loss: Callable[[], Any], micro: MicroBatch, share: float) -> Any:
        """The loss's result, or `COLLECTED`. `share` is the micro-batch's of the whole weight."""
        self._has_answered, self._is_in_loss = False, True
        try:
            with answering(partial(_answer, self, micro, share)):
                return loss()
        except _Collected:
            return COLLECTED
        finally:
            self._is_first_pass = self._is_in_loss = False

    def needs_second_round(self, dtype: torch.dtype) -> bool:
        """After passes that computed in `dtype`: whether they gave their rows a wrong gradient.

        If so, the same passes now give the right one. All ranks must call it.
        """
        if self._table is None:
            return False
        errors = [self._gradients[place].error(self._data) for place in sorted(self._gradients)]
        errors = [error for rank in self._data.gather(errors) for error in rank]
        if all(error <= max(_ROUNDING, 4 * torch.finfo(dtype).eps) for error in errors):
            return False
        if all(map(math.isfinite, errors)):
            notice(
                "after gather(), the loss uses the micro-batch's own samples or draws random "
                "numbers together with the gathered rows. Its exact gradient takes each pass "
                "twice; a loss of the gathered rows alone takes each once."
            )
        return True

    def answer(self, micro: MicroBatch, share: float, rows: Tensors) -> Tensors:
        self._check(micro, rows)
        if self._is_one_pass and self._data.size == 1 and micro.samples == self._samples:
            return rows
        if self._table is None:
            if not (self._is_collecting or self._is_one_pass):
                raise GatherCacheMiss if self._is_first_pass else _inconsistent()
            if micro.samples:  # a filler's rows are another pass's
                self._local.append((micro, tuple(tensor.detach() for tensor in rows)))
            if self._is_collecting:
                raise _Collected
            self._table = self._exchange()
        if [_form(tensor) for tensor in self._table or ()] != list(map(_form, rows)):
            raise _inconsistent()
        assert self._table
        live = partial(self._with_live_rows, micro.offset, share)
        return tuple(map(live, range(len(rows)), self._table, rows))

    def _with_live_rows(
        self, offset: int, share: float, place: int, table: Tensor, rows: Tensor
    ) -> Tensor:
        def hook(gradient: Tensor | None) -> Tensor | None:
            if gradient is None or self._is_in_loss:  # a penalty's own call of autograd
                return gradient
            return self._gradients[place].passed_on(gradient, share)

        whole = table.to(rows.device)
        whole = torch.cat([whole[:offset], rows, whole[offset + len(rows) :]])
        if whole.requires_grad:
            if place not in self._gradients:
                self._gradients[place] = GatherGradient(table)
            whole.register_hook(hook)
        return whole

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
        forms = [(micro.samples, list(map(_form, rows))) for micro, rows in self._local]
        forms = [form for each in self._data.gather(forms) for form in each]
        if not forms:  # the loss has not called `gather` on this step
            return None
        if any(form != forms[0][1] for _, form in forms):
            raise _inconsistent()
        if sum(samples for samples, _ in forms) != self._samples:
            raise Failure(
                "gather() lacks some rows of the batch: a micro-batch has weight 0, or its loss "
                "did not call it.\nCall it in every pass, and have weight() give more than 0."
            )
        table = []
        for column, (shape, dtype) in enumerate(forms[0][1]):
            whole = torch.zeros(self._samples, *shape, dtype=dtype, device=self._data.device)
            for micro, rows in self._local:
                whole[micro.offset : micro.offset + micro.samples] = rows[column]
            table.append(self._data.union(whole))
        self._local.clear()
        return tuple(table)


_answer = torch.compiler.disable(GatherCache.answer)


def _form(rows: Tensor) -> tuple[tuple[int, ...], torch.dtype]:
    return tuple(rows.shape[1:]), rows.dtype


def _inconsistent() -> Failure:
    return Failure(
        "gather() is given other tensors, or rows of another shape, from one micro-batch to the "
        "next.\nCall it alike in every pass, and pad the rows to a fixed length."
    )
