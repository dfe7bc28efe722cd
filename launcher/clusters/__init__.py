"""A cluster gives a plan its processes. Nothing here imports torch."""

from launcher.clusters.base import Cluster
from launcher.clusters.external import External, find_outside
from launcher.clusters.local import Local
from launcher.clusters.slurm.cluster import Slurm
from launcher.plugins import build_plugin
from launcher.runs.plan import Plan

__all__ = ["Cluster", "External", "Local", "Slurm", "choose_cluster", "find_outside"]


def choose_cluster(plan: Plan) -> Cluster:
    """The plan's cluster; or, where srun or torchrun has already started the ranks, those."""
    cluster = build_plugin("cluster", plan.config["cluster"], Cluster)
    outside = find_outside()
    if outside and (outside.size > 1 or (cluster.runs_here and plan.world_size > 1)):
        return External(outside, cluster)
    return cluster
