"""Fingerprint the data in each checkpoint, and refuse to resume on data that has changed."""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from launcher.base.errors import Refusal, some
from launcher.data.data_fingerprint import changed_data
from launcher.data.files import Files, digest_of
from launcher.data.generators import OwnGenerators
from launcher.data.sources import Source
from launcher.distributed.world import World
from launcher.inspection.state import DATA
from launcher.training.checkpointing.recipe_state import KEY as RECIPE_STATE
from launcher.training.state import TrainerState

_FROZEN = "the @frozen "


@dataclass
class DataCheck:
    """Covers the data's files, samples from all over it, and the seeds of its own generators.

    All ranks call each method together, before the recipe's own state is restored.
    """

    world: World
    held_out: Mapping[str, Source]
    files: Files
    generators: list[OwnGenerators]
    frozen: Mapping[str, str]  # the digests of the recipe's frozen models, which count as data

    def agree_on_generators(self, saved: Mapping[str, Any]) -> None:
        """An unseeded one begins elsewhere in each process, so all take over the first salts."""
        salts = saved.get("generator_salts") or self.world.broadcast(self._salts())
        for number, group in enumerate(self.generators):
            group.take_salts(salts.get(str(number), {}))

    def _salts(self) -> dict[str, dict[str, int]]:
        return {str(number): group.salts for number, group in enumerate(self.generators) if group}

    @cached_property
    def _digests(self) -> dict[str, str]:
        own = self.files if self.world.rank == 0 else {}
        of_files = self.world.broadcast({name: digest_of(paths) for name, paths in own.items()})
        return of_files | {f"{_FROZEN}{name}": digest for name, digest in self.frozen.items()}

    def changed_files(self, saved: Mapping[str, Any]) -> list[str]:
        known = saved.get("data_files", {})
        return [name for name, now in self._digests.items() if known.get(name, now) != now]

    def compare_with_earlier_run(self, known: Mapping[str, str], origin: Mapping[str, str]) -> None:
        """For `rerun` and `extend`. `origin` has the digest of any starting weights."""
        digests = {**self._digests, **origin}
        if changed := [name for name, now in digests.items() if known.get(name, now) != now]:
            raise Refusal(
                f"{some(changed)} has other contents than the earlier run had, so their results "
                "would not compare.\nRestore it, or add checkpoint.check_data=false."
            )

    def compare(self, source: Source, saved: Mapping[str, Any]) -> None:
        """Refuse data that is not that of a checkpoint. A stream is compared as it is read."""
        if changed := self.changed_files(saved):
            if changed[0].startswith(_FROZEN):
                raise Refusal(
                    f"{changed[0]} has other weights than at the checkpoint.\nPut them back. If "
                    "the change is meant, add checkpoint.check_data=false."
                )
            raise changed_data(f"{some(changed)} has other contents")
        # Release 0.2 did not reseed generators, and a stream is read with its state restored.
        is_comparable = "generator_salts" in saved or not self._salts()
        if source.size is None:
            states = saved.get(RECIPE_STATE, [{}])[0]
            is_comparable &= not any(path.startswith(DATA) for path in states)
        source.expect(saved.get("data_witness") if is_comparable else None)
        for name, data_fingerprint in saved.get("held_out_witnesses", {}).items():
            if name in self.held_out and self.held_out[name].size is not None:
                self.held_out[name].expect(data_fingerprint)

    def remember(self, source: Source, state: TrainerState) -> None:
        state.data = {"data_files": self._digests, "generator_salts": self._salts()}
        if self.world.rank == 0:
            data_fingerprints = {
                name: each.data_fingerprint() for name, each in self.held_out.items()
            }
            state.data["held_out_witnesses"] = {n: w for n, w in data_fingerprints.items() if w}
            state.data_fingerprint = source.data_fingerprint() or state.data_fingerprint
        # Any rank may have to save alone.
        state.data, state.data_fingerprint = self.world.broadcast(
            (state.data, state.data_fingerprint)
        )
