"""The commands of the batch script, and the notes through which a job's tasks instruct it.

Ranks restart inside their tasks. The script is for what tasks cannot do: to start them again when
one has been killed or a node has gone, and to requeue the job from outside a container.
"""

import shlex
from contextlib import suppress
from pathlib import Path
from typing import Literal

from launcher.base.files import read_bytes, write_text

Next = Literal["again", "requeue", "stopped"]
NODES_LEFT = "LAUNCHER_NODES_LEFT"  # in a task's environment: how many the job could use

_FUNCTIONS = """\
set +e
job=${{SLURM_ARRAY_JOB_ID:-$SLURM_JOB_ID}}${{SLURM_ARRAY_TASK_ID:+_$SLURM_ARRAY_TASK_ID}}
notes=$SUBMITIT_FOLDER/$job

# The tasks may ask for more nodes, and name some to leave out.
read_notes() {{
    ls "$SUBMITIT_FOLDER" >/dev/null  # so that NFS sees new files
    fewest={fewest} excluded=
    [ ! -e "$notes.nodes" ] || read -r fewest excluded <"$notes.nodes"
}}

update_request() {{
    [ -z "$excluded" ] || scontrol update JobId="$job" ExcNodeList={exclude}"$excluded"
{resize}}}

requeue() {{
    trap '' TERM
    scontrol requeue "$job" && update_request
    exit 75
}}

train() {{
    {srun} "$@" {command}
}}
"""

_RESIZE = """\
    scontrol update JobId="$job" NumNodes="$fewest-{most}"
"""

_FIXED = """
while true; do
    train
    status=$?
"""

_ELASTIC = """
# With --no-kill, SLURM ends the job without a requeue if it loses the node that this script is on.
guard() {{
    trap '' USR2
    trap 'ending=1' TERM
    until [ -n "$(sinfo -h -N -n "$2" -t down,fail)" ]; do
        [ -z "${{ending:-}}" ] || exit 0
        sleep 30 & wait $!
    done
    trap '' TERM
    scontrol requeue "$1" && scontrol update JobId="$1" NumNodes="$3"
}}

trap 'read_notes; update_request 2>/dev/null; exit 143' TERM  # SLURM itself may be requeueing it
while true; do
    read_notes
    allocated=$(squeue -h -j "$job" -o %N)
    nodes=($(scontrol show hostnames "${{allocated:-$SLURM_JOB_NODELIST}}" |
        grep -vxF "${{excluded//,/$'\\n'}}"))
    for count in {counts} 0; do ((count > ${{#nodes[@]}})) || break; done
    ((count >= fewest)) || requeue
    export {nodes_left}=${{#nodes[@]}}
    if spare=$(printf '%s\\n' "${{nodes[@]}}" | grep -m1 -vxF "$SLURMD_NODENAME"); then
        srun --overlap --nodes=1 --ntasks=1 --cpus-per-task=1 --gres=none --nodelist="$spare" \\
            --job-name=guard bash -c "$(declare -f guard); guard \\"\\$@\\"" guard \\
            "$job" "$SLURMD_NODENAME" "$fewest-{most}" &
    fi
    train --nodes="$count" --ntasks=$((count * {devices})) --ntasks-per-node={devices} \\
        --nodelist="$(IFS=,; echo "${{nodes[*]:0:count}}")"
    status=$?
    kill $(jobs -p) 2>/dev/null
    has_lost_node=$([ "$(squeue -h -j "$job" -o %N)" = "$allocated" ] || echo yes)
"""

_AFTER_TRAINING = """\
    read_notes
    next=$(cat "$notes.next" 2>/dev/null) && rm "$notes.next" || exit $status
    if [ "$next" = requeue ] || scontrol show job "$job" | grep -q ' PreemptTime=[0-9]'; then
        requeue
    fi
    # 140 is a wrapper that the warning of the time limit has ended.
    [ "$next" = again -a $status != 140 -o -n "${has_lost_node:-}" ] || exit $status
done
"""


def commands(srun: list[str], command: str, counts: list[int], devices: int, exclude: str) -> str:
    """The script after its set-up. It runs `command` on as many nodes of `counts` as it can."""
    is_elastic, most = len(counts) > 1, counts[0]
    functions = _FUNCTIONS.format(
        fewest=counts[-1],
        exclude=shlex.quote(f"{exclude},") if exclude else "",
        resize=_RESIZE.format(most=most) * is_elastic,
        srun=shlex.join(srun),
        command=command,
    )
    loop = _ELASTIC.format(
        counts=" ".join(map(str, counts)), most=most, devices=devices, nodes_left=NODES_LEFT
    )
    return functions + (loop if is_elastic else _FIXED) + _AFTER_TRAINING


class Notes:
    """The tasks' side of the script's `$notes` files."""

    def __init__(self, folder: Path, job_id: str, fewest: int) -> None:
        self._next, self._nodes = (folder / f"{job_id}.{name}" for name in ("next", "nodes"))
        self.fewest, self.excluded = fewest, list[str]()
        with suppress(FileNotFoundError):
            count, _, excluded = read_bytes(self._nodes).decode().strip().partition(" ")
            self.fewest, self.excluded = int(count), list(filter(None, excluded.split(",")))

    def ask(self, what: Next | None) -> None:
        """Say what the script is to do once the tasks have ended. With None it ends too.

        After "stopped" it goes on only if the job has been preempted or has lost a node.
        """
        with suppress(OSError):  # a full disk would end the next attempt too
            if what:
                write_text(self._next, what)
            else:
                self._next.unlink(missing_ok=True)

    def restrict(self, fewest: int, excluded: list[str]) -> None:
        """From now on, the job is to have at least so many nodes, and none of these."""
        self.fewest, self.excluded = fewest, list(dict.fromkeys([*self.excluded, *excluded]))
        write_text(self._nodes, f"{fewest} {','.join(self.excluded)}\n")
