"""Choose the `Source` for whatever a recipe's `train_data` or `eval_data` returns."""

from collections.abc import Sized
from dataclasses import replace
from typing import Any

from torch.utils.data import DataLoader, IterableDataset, default_collate

from launcher.base.errors import Refusal
from launcher.base.notices import notice
from launcher.data.from_dataloader import DataLoaderSource
from launcher.data.hugging_face import as_streams
from launcher.data.indexed import IndexedSource
from launcher.data.iterable import IterableSource
from launcher.data.mixed import MixtureSource
from launcher.data.mixture_members import IndexedMember, Member, StreamMember
from launcher.data.multi_stream import MultiStreamSource
from launcher.data.order import Split
from launcher.data.seeding import derive
from launcher.data.sources import Source
from launcher.distributed.world import World
from launcher.mixture import Mixture
from launcher.recipe import Recipe
from launcher.streams import Streams


def open_source(
    recipe: Recipe, method: str, data: Any, split: Split, seed: int, shuffle: bool, world: World
) -> Source:
    """Wrap `data`, which the recipe's `method` returned. `world` is the data-parallel group."""
    if isinstance(data, DataLoader):
        return _from_loader(recipe, method, data, split, seed)
    seed = derive(seed, method)
    if isinstance(data, Mixture):
        if method != "train_data":
            raise Refusal(
                f"the recipe's {method}() gave a Mixture, which has no end.\n"
                "Give its sources as a dictionary, so that each is evaluated by itself."
            )
        members = [
            _member(recipe, name, each, split, derive(seed, name), shuffle, world)
            for name, each in data.sources.items()
        ]
        return MixtureSource(recipe, data, members, split, seed)
    if isinstance(data, Streams) and method == "train_data":
        return MultiStreamSource(recipe, data, split, seed, shuffle, world)
    if isinstance(data, IterableDataset | Streams):  # `score` needs held-out parts in their order
        single_stream = IterableSource(recipe, data, split, seed)
        if method == "train_data" and (streams := as_streams(data)):
            multi_stream = MultiStreamSource(recipe, streams, split, seed, shuffle, world)
            multi_stream.single_stream = single_stream
            return multi_stream
        return single_stream
    _check_indexed(method, data)
    return IndexedSource(recipe, data, split, seed, shuffle)


def _member(
    recipe: Recipe, name: str, data: Any, split: Split, seed: int, shuffle: bool, world: World
) -> Member:
    if isinstance(data, IterableDataset):
        data = as_streams(data) or Streams([data])
    if isinstance(data, Streams):
        return StreamMember(name, data, split.batch_size, seed, shuffle, world.processes)
    if not (isinstance(data, Sized) and hasattr(data, "__getitem__")) or isinstance(data, str):
        raise Refusal(
            f"the Mixture's source {name} is a {type(data).__name__}.\nGive a Dataset with __len__ "
            "and __getitem__, an IterableDataset or a launcher.Streams."
        )
    if len(data) == 0:
        raise Refusal(f"the Mixture's source {name} is empty.\nLeave it out.")
    (source := IndexedSource(recipe, data, split, seed, shuffle)).train(drops_last=False)
    return IndexedMember(name, source)


def _check_indexed(method: str, data: Any) -> None:
    if not (isinstance(data, Sized) and hasattr(data, "__getitem__")):
        raise Refusal(
            f"the recipe's {method}() gave a {type(data).__name__}.\nReturn a Dataset with __len__ "
            "and __getitem__, an IterableDataset, a DataLoader or a launcher.Streams."
        )
    if len(data) == 0:
        raise Refusal(f"the recipe's {method}() gave an empty data set.")


def _from_loader(
    recipe: Recipe, method: str, loader: DataLoader[Any], split: Split, seed: int
) -> Source:
    if loader.batch_sampler is None:
        raise Refusal(
            f"the recipe's {method}() gave a DataLoader with batch_size=None, whose batches could "
            "not be split.\nGive it a batch_size or a batch_sampler."
        )
    if type(loader).__iter__ is not DataLoader.__iter__:
        raise Refusal(
            f"the recipe's {method}() gave a {type(loader).__name__}, whose own __iter__ would not "
            "be run.\nGive a plain DataLoader, and change its batches in its collate_fn."
        )
    source: Source
    if isinstance(loader.dataset, IterableDataset):
        sized = replace(split, batch_size=loader.batch_size or 1)
        source = IterableSource(recipe, loader.dataset, sized, derive(seed, method))
        source.drops_last = loader.drop_last
    else:
        _check_indexed(method, loader.dataset)
        source = DataLoaderSource(recipe, loader, split, derive(seed, method))
    if loader.num_workers:
        source.emulate_worker(loader.worker_init_fn)
    if loader.collate_fn is not default_collate:
        source.collate = loader.collate_fn
    if method == "train_data" and (source.split != split or loader.num_workers):
        notice(
            "the DataLoader decides the batches, so train.batch_size and train.shuffle do not "
            "apply. Its num_workers does not either: use train.workers."
        )
    return source
