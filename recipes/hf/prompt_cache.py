"""Tokenise prompts or preferences into the cache, and read them back one at a time."""

import json
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from torch.utils.data import Dataset

import launcher
from launcher import Refusal
from launcher.cache import cached

from ..corpus import TokenFile
from . import typed_json
from .examples import DataStats, Long, divided_numbers, span_of
from .layouts import BadRecord
from .pretrained import Pretrained
from .prompts import PromptParser
from .records import Data, PlainText
from .tokens import Encoder

Item = dict[str, Any]
"""A record as it is trained on. Its "ids" has one or several lists of tokens."""
Convert = Callable[[Mapping[str, Any], PromptParser, Encoder], Item]


class Items(Dataset[Item]):
    """Some of the items in a cache folder; by default, all of them."""

    def __init__(self, folder: Path, numbers: Sequence[int] | None = None) -> None:
        self.folder, self._ends = folder, TokenFile(folder / "ends", "<i8")
        self.numbers = range(len(self._ends)) if numbers is None else numbers
        self.stats = DataStats(**json.loads((folder / "tally.json").read_text()))
        self._columns = json.loads((folder / "columns.json").read_text())

    def __len__(self) -> int:
        return len(self.numbers)

    def __getitem__(self, index: int) -> Item:
        start, end = span_of(self._ends, self.numbers[index])
        with (self.folder / "items").open("rb") as file:
            file.seek(start)
            item: Item = typed_json.loads(file.read(end - start))
        if "columns" in item:  # it may lack a column, or have one that is left out for the others
            item["columns"] = {name: item["columns"].get(name) for name in self._columns}
        return item

    def only(self, numbers: Sequence[int]) -> "Items":
        return Items(self.folder, numbers)

    def divided(self, share: float) -> tuple["Items", "Items"]:
        """Those to train on, and the last `share` of each file."""
        train, held_out = divided_numbers(self.stats.files, share, by_file=True)
        return self.only(train), self.only(held_out)


@dataclass
class ItemSource:
    """Turns what one config key names into `Items` of at most `context - reserved` tokens."""

    data: Data
    pretrained: Pretrained
    parser: PromptParser
    convert: Convert
    context: int
    reserved: int  # for the completions that are to be generated
    long: Long

    def items(self) -> Items:
        settings = [self.convert.__name__, self.parser.renamed, self.context, self.reserved]
        inputs = [*self.data.identity, launcher.__version__, *settings, self.long]
        return Items(cached("hf_prompts", [*inputs, *self.pretrained.tokenizer_files], self._write))

    def _write(self, folder: Path) -> None:
        stats, columns, objects = DataStats(), dict[str, None](), set[str]()
        encoder = Encoder(lambda: self.pretrained.tokenizer, self.context)
        with (folder / "items").open("wb") as items, (folder / "ends").open("wb") as ends:
            for records in self.data.by_file(self.parser.is_header):
                for record in records:
                    if isinstance(record, PlainText):
                        raise Refusal(
                            f"{self.data.name} has running text, and this recipe needs records.\n"
                            "Save them as JSON Lines, CSV or Parquet, with that ending."
                        )
                    try:
                        item = self.convert(record.columns, self.parser, encoder)
                    except BadRecord as error:
                        raise Refusal(f"{record.where}: {error}") from None
                    if self._fits(item, record.where, stats):
                        stats.examples += 1
                        items.write(_encode(item, objects) + b"\n")
                        columns |= dict.fromkeys(item.get("columns", ()))
                        ends.write(items.tell().to_bytes(8, "little"))
                stats.files.append(stats.examples - sum(stats.files))
        stats.warnings, stats.turn_ends = list(encoder.warnings), list(encoder.turn_ends)
        stats.warnings += [
            f"has objects, such as images, in the column {name}, so its prompts come without it."
            for name in sorted(objects)
        ]
        stats.finish(folder, self.context, self.long)
        (folder / "columns.json").write_text(json.dumps([n for n in columns if n not in objects]))

    def _fits(self, item: Item, where: str, stats: DataStats) -> bool:
        """It may cut an item's answers, but never its prompt."""
        length = max(map(len, item["ids"])) + self.reserved
        stats.longest = max(stats.longest, length)
        if length <= self.context:
            return True
        more = " with its completion" * bool(self.reserved)
        stats.first_long = stats.first_long or f"{where}: it has {length} tokens{more}"
        is_cut = self.long == "cut" and item.get("start", self.context) < self.context
        item["ids"] = [ids[: self.context] for ids in item["ids"]]
        stats.cut += is_cut
        stats.dropped += not is_cut
        return is_cut


def _encode(item: Item, objects: set[str]) -> bytes:
    """Columns that the cache cannot hold, such as images, leave the item and join `objects`."""
    try:
        return typed_json.dumps(item)
    except TypeError:
        columns = item["columns"]
        objects.update(name for name in columns if not typed_json.can_store(columns[name]))
        item["columns"] = {name: columns[name] for name in columns if name not in objects}
        return typed_json.dumps(item)
