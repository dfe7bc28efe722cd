"""Step an optimizer on a strategy's master weights: in place, or gathered into full tensors."""

import warnings
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from launcher.base.notices import collecting, notice
from launcher.distributed.shard import Shard, balance_over_ranks
from launcher.distributed.torch_internals.optimizers import has_own_state_dict
from launcher.optim.factory import OptimizerFactory
from launcher.strategies import Strategy

_PROBE_STEPS = 12


class Stepper:
    """An optimizer that updates the master weights in place, be they full tensors or shards.

    A `Phase` steps it, and checkpoints ask it which shards the optimizer's state belongs to.
    """

    has_whole_state = False  # whether a parameter's state is all on one rank

    def __init__(self, factory: OptimizerFactory, strategy: Strategy, optimizer: Optimizer) -> None:
        self.optimizer = optimizer
        self.lr_scales = factory.lr_scales
        self._names = set(factory.names)
        self._strategy = strategy

    def masters(self) -> list[Shard]:
        """This rank's shards of the master weights that it trains. They receive the gradients."""
        return [shard for shard in self._strategy.shards() if shard.name in self._names]

    def shards(self) -> list[Shard]:
        """The tensors that it steps on this rank. Their state has the layout of their storage."""
        return self.masters()

    def copies(self) -> list[Shard]:
        """Replicas that it steps just as another rank does. Their state is not saved."""
        working = self._strategy.working_shards()
        return [s for s in working if s.name in self._names and s.stepped_as is not None]

    def replica(self) -> tuple[int, int]:
        """This rank's index among those that hold the same optimizer state, and their number."""
        return self._strategy.replica()

    def step(self) -> None:
        self.optimizer.step()


class _Piece(NamedTuple):
    name: str
    start: int
    size: int


class FullTensorStepper(Stepper):
    """Runs an optimizer that needs full tensors, such as Muon, under a strategy that shards them.

    Each parameter has one owner rank, which keeps its optimizer state. In a step the owners receive
    the weights and the gradients, update the weights, and send the shards back: three all-to-alls.
    """

    has_whole_state = True

    def __init__(
        self, factory: OptimizerFactory, strategy: Strategy, shapes: Mapping[str, list[int]]
    ) -> None:
        self._strategy, self._names = strategy, set(factory.names)
        world = self._world = strategy.world
        is_divisible = world.size == 1 or world.broadcast(_updates_tensors_independently(factory))
        if not is_divisible:
            notice(
                f"{factory.target.path} may couple its parameters, so rank 0 steps them all and "
                "keeps all its state."
            )
        sizes = {name: torch.Size(shapes[name]).numel() for name in factory.names}
        self._owners = _assign_owners(sizes, world.size if is_divisible else 1)
        self._full_tensors = {
            name: nn.Parameter(
                torch.zeros(shapes[name], dtype=strategy.master_dtype, device=world.device)
            )
            for name in factory.names
            if self._owners[name] == world.rank
        }
        self._orders = {shard.name: shard.order for shard in self.masters() if shard.order}
        sent, returned = (
            [_Piece(shard.name, shard.start, shard.size) for shard in shards]
            for shards in self._local_shards()
        )
        self._sent, self._returned = zip(*world.gather((sent, returned)), strict=True)
        self._gather_to_owners(
            self._names, [shard.values for shard in self._local_shards()[0]], self._full_tensors
        )
        super().__init__(factory, strategy, factory(self._full_tensors))

    def shards(self) -> list[Shard]:
        return [Shard.whole(name, tensor) for name, tensor in self._full_tensors.items()]

    def copies(self) -> list[Shard]:
        return []

    def replica(self) -> tuple[int, int]:
        return 0, 1

    def _local_shards(self) -> tuple[list[Shard], list[Shard]]:
        """Return the shards that this rank sends, and those it receives back, sorted by owner."""
        masters = self.masters()
        sent = [s for s in masters if s.size and self._strategy.replica()[0] == 0]
        returned = [shard for shard in (*masters, *super().copies()) if shard.size]
        for shards in (sent, returned):
            shards.sort(key=lambda shard: self._owners[shard.name])
        return sent, returned

    @torch.no_grad()
    def step(self) -> None:
        # Where a strategy gives a parameter no gradient, it does so on every rank.
        without_gradient = {
            s.name for s in self.masters() if s.optimizer_key.grad is None and _is_stepped(s)
        }
        names = self._names - without_gradient
        sent, returned = ([s for s in shards if s.name in names] for shards in self._local_shards())
        whole = {name: tensor for name, tensor in self._full_tensors.items() if name in names}
        gradients = {name: torch.empty_like(tensor) for name, tensor in whole.items()}
        self._gather_to_owners(names, [shard.values for shard in sent], whole)
        self._gather_to_owners(names, [_gradient_of(shard) for shard in sent], gradients)
        for name, tensor in self._full_tensors.items():
            tensor.grad = gradients.get(name)
        if self._full_tensors:
            self.optimizer.step()
            self.optimizer.zero_grad()

        ordered = {
            n: self._orders[n].apply(t) if n in self._orders else t for n, t in whole.items()
        }
        outgoing = [
            [_slice_of(ordered, p) for p in pieces if p.name in whole] for pieces in self._returned
        ]
        incoming = self._exchange(outgoing, self._by_owner(self._returned, names))
        for shard, values in zip(returned, incoming, strict=True):
            with shard.writing() as master:
                master.copy_(values)

    @torch.no_grad()
    def _gather_to_owners(
        self, names: set[str], values: list[Tensor], into: Mapping[str, Tensor]
    ) -> None:
        """Fill the owners' full tensors. `values` has a tensor for each piece this rank sends."""
        remaining = iter(values)
        outgoing = [[next(remaining) for _ in own] for own in self._by_owner(self._sent, names)]
        wanted = [[piece for piece in pieces if piece.name in into] for pieces in self._sent]
        pieces = [piece for each in wanted for piece in each]
        for piece, received in zip(pieces, self._exchange(outgoing, wanted), strict=True):
            _slice_of(into, piece).copy_(received)
        for name in self._orders.keys() & into.keys():
            into[name].copy_(self._orders[name].undo(into[name]).clone())

    def _by_owner(self, layout: Sequence[list[_Piece]], names: set[str]) -> list[list[_Piece]]:
        """This rank's pieces of the named parameters, for each owner."""
        local = [piece for piece in layout[self._world.rank] if piece.name in names]
        return [[p for p in local if self._owners[p.name] == r] for r in range(self._world.size)]

    def _exchange(self, outgoing: list[list[Tensor]], wanted: list[list[_Piece]]) -> list[Tensor]:
        """All-to-all: send `outgoing[r]` to rank r, and return the values of `wanted` pieces."""
        device, dtype = self._world.device, self._strategy.master_dtype
        tensors = [tensor.to(device, dtype) for each in outgoing for tensor in each]
        received = self._world.all_to_all(
            torch.cat([torch.empty(0, dtype=dtype, device=device), *tensors]),
            [sum(map(len, each)) for each in outgoing],
            [sum(piece.size for piece in each) for each in wanted],
        )
        sizes = [piece.size for each in wanted for piece in each]
        return list(received.split(sizes)) if sizes else []


def _is_stepped(shard: Shard) -> bool:
    """False for Gemini's empty shard on this rank, whose missing gradient does not mean unused."""
    return isinstance(shard.optimizer_key, nn.Parameter) or shard.storage.numel() > 0


def _gradient_of(shard: Shard) -> Tensor:
    gradient = shard.optimizer_key.grad
    assert gradient is not None
    return shard.within(gradient)


def _slice_of(tensors: Mapping[str, Tensor], piece: _Piece) -> Tensor:
    return tensors[piece.name].detach().view(-1)[piece.start : piece.start + piece.size]


def _assign_owners(sizes: Mapping[str, int], ranks: int) -> dict[str, int]:
    """Balance parameters over ranks greedily: largest first, each to the least loaded rank."""
    names = sorted(sizes, key=lambda name: -sizes[name])
    return dict(zip(names, balance_over_ranks((sizes[name] for name in names), ranks), strict=True))


def _updates_tensors_independently(factory: OptimizerFactory) -> bool:
    """Probe whether a small matrix gets the same updates alone as between two others.

    It does not under an optimizer that uses a global norm, estimates one rate for all parameters,
    or seeds a parameter by its position. Such an optimizer cannot be split between ranks.
    """

    def trained(names: list[str]) -> list[object]:
        tensors = {name: nn.Parameter(torch.linspace(-1, 2, 12).view(4, 3)) for name in names}
        groups = [{**factory.groups[0], "params": names}]
        optimizer = OptimizerFactory(factory.target, groups, fuse=False)(tensors)
        assert not has_own_state_dict(optimizer), "its state could not be joined from several ranks"
        for step in range(_PROBE_STEPS):
            for name, tensor in tensors.items():
                tensor.grad = (tensor.detach() + step / 10).cos() * (1 if name == "own" else 100)
            optimizer.step()
        numbers = [v for v in optimizer.param_groups[0].values() if isinstance(v, int | float)]
        return [tensors["own"].tolist(), numbers]

    try:
        with collecting([]), warnings.catch_warnings():
            warnings.simplefilter("ignore")
            return trained(["own"]) == trained(["before", "own", "after"])
    except Exception:  # a third-party optimizer may reject the probe. One owner is always safe.
        return False
