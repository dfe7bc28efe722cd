"""The time of one step."""

from functools import partial

from benchmarks.bench import Bench, Command
from benchmarks.figures import Ratio, show
from benchmarks.turns import patient_launcher, time_steps

ENGINES = ("ddp", "fsdp", "deepspeed", "colossalai")
_PEERS = ("plain", "trainer", "fabric", "accelerate")


def mlp(bench: Bench) -> None:
    def commands(steps: int) -> dict[str, Command]:
        ours = patient_launcher(bench, "recipe=mlp", f"train.steps={steps}")
        return {"launcher": ours, **{name: bench.peer(name, "mlp", steps) for name in _PEERS}}

    seconds = time_steps(bench, commands, block=200, turns=10 * bench.rounds)
    ratios = [Ratio("launcher", "plain"), *(Ratio("launcher", name, 1) for name in _PEERS[1:])]
    show("Step, tiny MLP", "ms", seconds, ratios)


def callbacks(bench: Bench) -> None:
    counter = "+callbacks.count._target_=benchmarks.{}.CountingSteps"
    module = ("recipe=lightning", "recipe.module._target_=benchmarks.lightning_mlp.Module")

    def commands(steps: int) -> dict[str, Command]:
        ours = partial(patient_launcher, bench, f"train.steps={steps}")
        return {
            "recipe": ours("recipe=mlp"),
            "recipe with a callback": ours("recipe=mlp", counter.format("workloads")),
            "module": ours(*module),
            "module with a callback": ours(*module, counter.format("lightning_mlp")),
        }

    seconds = time_steps(bench, commands, block=256, turns=30 * bench.rounds)
    ratios = [Ratio(f"{name} with a callback", name, 1.02) for name in ("recipe", "module")]
    show("Step, tiny MLP, with a callback that reads nothing", "ms", seconds, ratios)


def gpt(bench: Bench) -> None:
    def commands(steps: int) -> dict[str, Command]:
        ours = partial(patient_launcher, bench, "recipe=gpt", f"train.steps={steps}")
        found = {f"{name} 32": bench.peer(name, "gpt", steps) for name in _PEERS}
        for precision in ("32", "bf16", "16"):
            found[f"plain {precision}"] = bench.peer("plain", "gpt", steps, precision)
            found[f"launcher {precision}"] = ours(f"precision={precision}")
        for precision in ("32", "bf16"):
            found[f"compiled {precision}"] = ours(f"precision={precision}", "train.compile=true")
        return found

    seconds = time_steps(bench, commands, block=gpt_block(bench), turns=5 * bench.rounds)
    ratios = [
        *(Ratio(f"launcher {precision}", f"plain {precision}", 1) for precision in ("32", "bf16")),
        *(
            Ratio(f"compiled {precision}", f"plain {precision}", 0.9)
            for precision in ("32", "bf16")
        ),
        Ratio("launcher 16", "launcher 32", 1.5),
        Ratio("plain 16", "plain 32"),
        *(Ratio("launcher 32", f"{name} 32") for name in _PEERS[1:]),
    ]
    show("Step, small GPT", "ms", seconds, ratios)


def engines(bench: Bench) -> None:
    def commands(steps: int) -> dict[str, Command]:
        ours = partial(patient_launcher, bench, "recipe=gpt", f"train.steps={steps}")
        found = {}
        for engine in ENGINES:
            found[engine] = ours(f"strategy={engine}", "hardware.devices=2")
            found[f"{engine} by hand"] = bench.by_hand(engine, "gpt", steps)
        return found

    if bench.has_two_devices():
        seconds = time_steps(
            bench, commands, block=gpt_block(bench), turns=10 * bench.rounds, ranks=2
        )
        ratios = [Ratio(engine, f"{engine} by hand", 1.02) for engine in ENGINES]
        show("Step, small GPT on 2 ranks", "ms", seconds, ratios)


def gpt_block(bench: Bench) -> int:
    """A multiple of the logging interval, so that every block logs equally often."""
    return 10 if bench.hardware == "cpu" else 200
