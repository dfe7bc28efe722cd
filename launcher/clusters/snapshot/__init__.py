"""A copy of the code: what a run keeps, and what a job that waits or is requeued runs.

The job imports from the copy and works in the original folder, so relative paths keep their
meaning. What is not source is linked, for code that looks for data beside itself.
"""

from launcher.clusters.snapshot.contents import TooLarge
from launcher.clusters.snapshot.project import ProjectCode, next_snapshot, renew_launcher

__all__ = ["ProjectCode", "TooLarge", "next_snapshot", "renew_launcher"]
