"""`hardware.min_nodes`: find the smaller numbers of nodes on which a job is the same training."""

from typing import Any

from launcher.base.errors import Refusal, some
from launcher.base.notices import collecting, notice
from launcher.records.plan import Plan, leaves
from launcher.strategies.assembly import assemble


def smaller_sizes(draft: Plan, full: Plan) -> dict[str, dict[str, Any]]:
    """`Plan.smaller` for a `draft`, which the plugins have made into `full` for all its nodes.

    A size that they refuse is left out. If that leaves none, the job is refused.
    """
    sizes, refusals = {}, {}
    known = dict(leaves(full.config))
    for count in range(draft.settings.hardware.min_nodes or draft.nodes, draft.nodes):
        try:
            with collecting([]):  # the full size has given its notices
                plan, _ = assemble(draft.with_values({"hardware.nodes": count}))
        except Refusal as error:
            refusals[count] = error
            continue
        sizes[str(count)] = {k: v for k, v in leaves(plan.config) if known.get(k) != v}
    if refusals:
        count, refusal = min(refusals.items())
        if not sizes:
            raise Refusal(
                f"hardware.min_nodes={count} offers no size that the job can run on: {refusal}\n"
                "Or leave hardware.min_nodes out."
            )
        cause = str(refusal).partition("\n")[0]
        notice(f"the job will not run on {some(map(str, refusals))} node(s). On {count}: {cause}")
    return sizes
