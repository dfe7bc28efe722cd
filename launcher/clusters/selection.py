"""Choose the cluster that will start a plan's ranks."""

from launcher.clusters.base import Cluster
from launcher.clusters.debugging import InProcess
from launcher.clusters.external import External, find_external_launch
from launcher.records.plan import Plan


def choose_cluster(plan: Plan) -> Cluster:
    """The configured cluster, unless `debug=true` or an outer srun or torchrun replaces it."""
    if plan.settings.debug:
        return InProcess()
    cluster = plan.settings.cluster.build(Cluster)
    launcher = find_external_launch()
    if launcher and (launcher.size > 1 or (cluster.runs_here and plan.world_size > 1)):
        return External(launcher, cluster)
    return cluster
