"""Real ranks with a real process group, kept alive from one case to the next."""

import copy
import itertools
import multiprocessing.connection
import os
import tempfile
import traceback
from functools import cache, reduce
from pathlib import Path

import psutil

from launcher.base.errors import Failure, Refusal
from launcher.base.notices import collecting
from launcher.config.compose import Composer
from launcher.config.overrides import GROUPS, key_of, parse
from launcher.config.planning import checked_plan, draft_plan
from launcher.config.resolving import resolve
from launcher.distributed.place import Place
from launcher.records.record import Record
from launcher.records.stored import load_plan, save_plan
from tests.support import gpus
from tests.support.results import Run
from tests.support.server import CONF, gaudi_double, start_process

TIMEOUT = 240
MAX_THREADS = 60


@cache
def composer():
    return Composer(str(CONF))


@cache
def _composed(*overrides):
    return resolve(composer().compose(list(overrides)), Path())


def plan_for(*overrides, folder=Path("/nonexistent")):
    """Each option is composed once, and spliced in: Hydra would take most of a case's time."""
    job = copy.deepcopy(_composed())
    for override in overrides:
        if (group := key_of(override)) in GROUPS:
            bare = [f"{group}._target_=x"] * override.endswith("=custom")
            option = _composed(override, *bare)
            job.config[group] = copy.deepcopy(option.config[group])
            job.choices[group] = option.choices[group]
    for override in overrides:
        *path, key = key_of(override).split(".")
        if path or key not in GROUPS:
            node = reduce(lambda node, name: node.setdefault(name, {}), path, job.config)
            node[key] = parse(override).value()
    plan = draft_plan(job, folder)
    with gaudi_double(plan.choices["hardware"] == "gaudi_double"), gpus.presumed():
        return checked_plan(plan)


def _serve(connection, place, folder, hardware_name):
    from launcher.distributed.rendezvous import process_group
    from launcher.hardware import CPU, CUDA

    log = os.open(folder / f"rank-{place.rank}.log", os.O_WRONLY | os.O_CREAT)
    os.dup2(log, 1)
    os.dup2(log, 2)
    hardware = CUDA() if hardware_name == "cuda" else CPU()
    double = gaudi_double(hardware_name == "gaudi_double")
    with double, hardware.activate(place), process_group(hardware.backend, place, folder):
        while True:
            function, arguments = connection.recv()
            try:
                connection.send((function(place, *arguments), None))
            except (Refusal, Failure) as error:
                connection.send((None, error))
            except Exception:
                connection.send((None, RuntimeError(traceback.format_exc())))


class Pool:
    def __init__(self, size, hardware):
        self.folder = tempfile.TemporaryDirectory()
        self.connections, self.processes = [], []
        for rank in range(size):
            ours, theirs = multiprocessing.Pipe()
            place = Place("pool", rank, size, rank, size)
            folder = Path(self.folder.name)
            process = start_process(hardware, _serve, theirs, place, folder, hardware)
            theirs.close()  # so that the death of a rank ends the wait for it
            self.connections.append(ours)
            self.processes.append(process)

    def call(self, function, arguments):
        for connection in self.connections:
            connection.send((function, arguments))
        results = {}
        while waiting := [c for c in self.connections if c not in results]:
            ready = multiprocessing.connection.wait(waiting, TIMEOUT)
            assert ready, "the ranks hang"
            for connection in ready:
                results[connection], error = connection.recv()
                if error:
                    raise error
        return [results[connection] for connection in self.connections]

    def close(self):
        for process in self.processes:
            process.kill()
            process.join()
        self.folder.cleanup()


class Pools:
    def __init__(self):
        self.pools = {}

    def call(self, size, function, *arguments, hardware="cpu"):
        """`function(place, *arguments)` on every rank. The first error is raised here."""
        key = (size, hardware)
        if key not in self.pools:
            self.pools[key] = Pool(*key)
        try:
            results = self.pools[key].call(function, arguments)
        except BaseException:
            self.pools.pop(key).close()  # its other ranks may be stuck in a collective
            raise
        # Engines leave process groups behind, whose threads keep polling.
        if psutil.Process(self.pools[key].processes[0].pid).num_threads() > MAX_THREADS:
            self.pools.pop(key).close()
        return results

    def close(self):
        while self.pools:
            self.pools.popitem()[1].close()


@cache
def world_of(place, device):
    from launcher.distributed.world import World

    return World.of(place, device)


def _train(place, folder, stop_after, measure):
    from launcher.strategies.assembly import assemble
    from launcher.worker.session import Session
    from launcher.worker.watchdog import Watchdog

    plan, strategy = assemble(load_plan(folder))
    asked, measured = itertools.count(), []
    if measure:
        step = strategy.step

        def measuring_step(clip):
            norm = step(clip)
            measured.append(measure(strategy))
            return norm

        strategy.step = measuring_step

    def stop_asked():
        return place.rank == place.size - 1 and next(asked) == stop_after

    with strategy.hardware.activate(place), collecting(plan.notices):
        world = world_of(place, strategy.hardware.device)
        session = Session(plan, strategy, world, Watchdog(plan.run, place, None), stop_asked)
        state = session.run()
    if place.rank == 0:
        plan.run.end(state)
    return measured


class TrainingRuns:
    def __init__(self, pools, folder, hardware):
        self.pools, self.hardware = pools, hardware
        self.folders = (folder / f"run-{number}" for number in itertools.count())

    def __call__(self, *overrides, ranks=1, nodes=1, resume=None, stop_after=None, measure=None):
        """The last rank requests a stop once its stop flag has been polled `stop_after` times."""
        folder = resume.path if resume else next(self.folders)
        layout = [f"hardware.devices={ranks // nodes}", f"hardware.nodes={nodes}"]
        if nodes > 1:  # the nodes are only a way of grouping the ranks here
            layout += ["cluster=slurm", "dry_run=true"]
        defaults = [f"hardware={self.hardware}", "train.log_every=1", *layout]
        plan = plan_for(*defaults, *overrides, folder=folder)
        plan.run.create(Record())
        save_plan(plan)
        if (hardware := plan.choices["hardware"]) == "cuda":
            gpus.require_count(ranks)
        run = self.last = Run(folder)  # which a test can still look at if it fails
        run.measured = self.pools.call(
            ranks, _train, folder, stop_after, measure, hardware=hardware
        )
        return run
