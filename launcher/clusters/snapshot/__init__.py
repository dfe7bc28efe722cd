"""Code snapshots: the copy of the code that a run keeps, and that a queued or requeued job runs.

The job imports from the copy and works in the original folder, so relative paths keep their
meaning. Files that are not source are linked, for code that looks for data beside itself.
"""

from launcher.clusters.snapshot.contents import TooLarge
from launcher.clusters.snapshot.project import ProjectCode, next_snapshot, renew_launcher

__all__ = ["ProjectCode", "TooLarge", "next_snapshot", "renew_launcher"]
