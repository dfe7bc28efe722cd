"""Stop a run whose loss depends on how the batch is split. `split_trial.py` runs the trials."""

import copy
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from launcher.base.errors import Failure
from launcher.base.notices import notice
from launcher.data.sources import KEPT_SAMPLES, Source
from launcher.model.dropout import without_dropout
from launcher.optim.phase import Phase
from launcher.recipe import defines
from launcher.training.exact_means import ClassLosses, Loss
from launcher.training.runner import ModelRunner
from launcher.training.split_trial import SplitTrial, Verdict


class SplitCheck:
    """Keeps the first samples that a source gives, and decides when to try a loss on them.

    The trials also show which classification losses a loss calls, which `exact_means.py` needs.
    All ranks call each method together, with the same result.
    """

    def __init__(self, runner: ModelRunner, source: Source) -> None:
        self._runner, self._source = runner, source
        self._settings = train = runner.settings.train
        self._samples: list[bytes] = []
        self._known: dict[str, ClassLosses] = {}  # by the name of the loss
        self._uses: Counter[str] = Counter()  # of each loss since its first trial
        is_needed = train.exact_means or not train.allow_split_dependence
        # A trial would have to repeat a rollout many times, to learn the weights of its parts.
        is_needed &= not (runner.rollout and defines(runner.recipe, "weight"))
        source.keeps_samples = self._is_needed = is_needed and runner.may_split

    def offer(self, samples: Sequence[bytes]) -> None:
        self._samples += samples[: KEPT_SAMPLES - len(self._samples)]

    def before_update(self, phase: Phase) -> ClassLosses:
        """Try a phase's loss before its 1st, 10th, 100th update and so on, in evaluation mode.

        Before its 2nd, try it in training mode. That comes later so that what a model sets up in
        its first training pass, such as a data-dependent initialisation, is done by a real one.
        """
        runner, name = self._runner, phase.name or "loss"
        known = self._known_of(name, is_on=not phase.compiled)
        number, has_samples = self._uses[name] + 1, True
        # Going into evaluation mode would average ranks that are meant to drift apart.
        may_repeat = not runner.strategy.capabilities.lets_ranks_drift
        if self._is_needed and (number == 1 or (may_repeat and str(number).rstrip("0") == "1")):
            with self._evaluating():
                has_samples = self._check(name, phase.loss, known)
        elif self._is_needed and number == 2 and may_repeat:
            self._check_training_mode(name, phase.loss, known)
        self._uses[name] += has_samples
        return known

    def before_evaluation(self, loss: Loss) -> ClassLosses:
        """Try the loss before it is first evaluated. The model must be in evaluation mode."""
        known = self._known_of("loss", is_on=True)
        if self._is_needed and not self._uses["loss"]:
            self._uses["loss"] += self._check("loss", loss, known)
        return known

    def _known_of(self, name: str, is_on: bool) -> ClassLosses:
        if name not in self._known:
            self._known[name] = ClassLosses(is_on and self._settings.exact_means)
        return self._known[name]

    @contextmanager
    def _evaluating(self) -> Iterator[None]:
        inspector = self._runner.inspector
        try:
            with inspector.evaluating(is_saved=False):
                yield
        except RuntimeError as error:  # of the engine, as it reshards the weights
            raise inspector.explain.explained(error, evaluating=False) from error

    def _check_training_mode(self, name: str, loss: Loss, known: ClassLosses) -> None:
        """Only the modules' flags are set, since a `train()` of the user's may do more."""
        runner = self._runner
        if self._settings.allow_split_dependence:
            return
        if not runner.world.all(not runner.inspector.has_seen_writes):
            return  # each pass would see the writes of the one before
        training = [module for module in runner.model.modules() if module.training]
        with self._evaluating(), without_dropout():
            flags = [module.training for module in training]
            try:
                for module in training:
                    module.training = True
                self._check(name, loss, copy.deepcopy(known), is_training=True)
            finally:
                for module, flag in zip(training, flags, strict=True):
                    module.training = flag

    def _check(self, name: str, loss: Loss, known: ClassLosses, is_training: bool = False) -> bool:
        """Raise if `loss` depends on the split. Returns False if there are too few samples yet."""
        world = self._runner.world
        share = -(-KEPT_SAMPLES // world.data.size) * (world.data.rank < KEPT_SAMPLES)
        samples = [sample for rank in world.data.gather(self._samples[:share]) for sample in rank]
        if len(samples) < 2:
            return False
        # A trial needs no more memory than a training pass, unless that has very few samples.
        usual = self._source.split.largest_micro_batch
        size = min(len(samples), KEPT_SAMPLES, usual if usual >= 4 else 2 * usual)
        trial = SplitTrial(self._runner, self._source, name, loss, known, is_training)
        with trial.leaving_no_trace():
            for start, cut in _cuts(len(samples), size):
                result = trial.run(samples[start:][:size], cut)
                # Rounding could lead ranks to different verdicts, and they must act alike.
                result, known.per_sample, known.is_on = world.broadcast(
                    (result, known.per_sample, known.is_on)
                )
                if result.parts:
                    known.learn(result.parts)
                self._act_on(result.verdict, result.evidence, name, known, is_training)
                if result.verdict is Verdict.UNKNOWN:
                    break
        return True

    def _act_on(
        self, verdict: Verdict, evidence: str, name: str, known: ClassLosses, is_training: bool
    ) -> None:
        if verdict is Verdict.EXACT_WITHOUT_RESCALING:
            known.is_on = False
        elif verdict is Verdict.UNKNOWN:
            print(f"whether {name}() depends on the split was not checked: {evidence}")
        elif self._settings.allow_split_dependence:
            return
        elif verdict is Verdict.DEPENDS:
            raise _dependence(name, f"in training mode, {evidence}" if is_training else evidence)
        elif verdict is Verdict.RANDOM and not is_training:
            notice(
                f"{name}() draws random numbers for its micro-batch as a whole, so its value "
                "depends on the split, and no other dependence can be found. `verify` tells more."
            )


def _cuts(samples: int, size: int) -> list[tuple[int, int]]:
    """Where each trial's samples begin, and where they are cut in two.

    Two parts may have the same mean count by chance, so the trials differ in both.
    """
    last = samples - size
    if size == 2:
        return [(start, 1) for start in range(0, last + 1, 2)][:6]
    return [(0, size // 2), (last, size - 1), (last // 2, max(1, size // 4))]


def _dependence(name: str, evidence: str) -> Failure:
    return Failure(
        f"the recipe's {name}() depends on how the batch is split: {evidence}. So the result "
        "would change with the number of ranks and with train.micro_batch_size.\n"
        "Return a mean. If it is over other items than the samples, as with a mask, have "
        "weight(batch) count them. If the loss couples samples, or the count arises in it, use "
        "launcher.gather(). `verify` tells which it is.\n"
        "If a loss for each micro-batch is what you mean, add train.allow_split_dependence=true."
    )
