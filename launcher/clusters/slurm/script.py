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
NODES = "LAUNCHER_NODES"  # in an elastic job's tasks: those that it still has, and may use

_FUNCTIONS = """\
set +eu
job=${{SLURM_ARRAY_JOB_ID:-$SLURM_JOB_ID}}${{SLURM_ARRAY_TASK_ID:+_$SLURM_ARRAY_TASK_ID}}
notes=$SUBMITIT_FOLDER/$job has_trained= has_lost_node=

# The tasks may ask for more nodes, and name some to leave out.
read_notes() {{
    ls "$SUBMITIT_FOLDER" >/dev/null  # so that NFS sees new files
    fewest={fewest} excluded=
    [ ! -e "$notes.nodes" ] || read -r fewest excluded <"$notes.nodes"
}}

update_request() {{
    changes=({resize})
    # Nodes are left out only if that leaves enough, or SLURM would hold the job for ever.
    trial=(--test-only --dependency= --nodes="$fewest" --exclude={exclude}"$excluded")
    if [ -n "$excluded" ] && sbatch "${{trial[@]}}" "$0" &>/dev/null; then
        changes+=(ExcNodeList={exclude}"$excluded")
    fi
    ((${{#changes[@]}} == 0)) || scontrol update JobId="$job" "${{changes[@]}}"
}}

requeue() {{
    trap '' TERM
    scontrol requeue "$job" && update_request
    exit 75
}}

train() {{
    {srun} "$@" {command}
}}
"""

_FIXED = """
while true; do
    train
    status=$?
"""

_ELASTIC = """
# With --no-kill, SLURM ends the job without a requeue if it loses the node of this script.
# So this runs on another. SLURM takes no update then, so the node is left out at later requeues.
guard() {{
    trap '' USR2
    trap 'ending=1; trap "" TERM' TERM  # a second signal must not end sinfo
    until was_ending=${{ending:-}}; is_host_down; do
        [ -z "$was_ending" ] || exit 0
        [ -n "${{ending:-}}" ] || {{ sleep 30 & wait $!; }}
    done
    read_notes
    echo "$fewest ${{excluded:+$excluded,}}$host" >"$notes.nodes"
    scontrol requeue "$job"
}}

is_host_down() {{
    [ -n "$(sinfo -h -N -n "$host" -t down,fail)" ]
}}

host=$SLURMD_NODENAME
guarding=$(declare -f guard is_host_down read_notes)
guarding+=$'\\n'$(declare -p job notes host)

# SLURM itself may be requeueing the job, which after a lost node would ask for fewer.
terminated() {{
    read_notes
    scontrol show job "$job" | grep -q " Restarts=${{SLURM_RESTART_COUNT:-0}} " || update_request
    exit 143
}}
trap terminated TERM

while true; do
    read_notes
    allocated=$(squeue -h -j "$job" -o %N)
    all=($(scontrol show hostnames "${{allocated:-$SLURM_JOB_NODELIST}}"))
    nodes=($(printf '%s\\n' "${{all[@]}}" | grep -vxF "${{excluded//,/$'\\n'}}"))
    if ((${{#nodes[@]}} < fewest)); then
        # A new allocation is used as it is, so that each requeue follows an attempt, which counts.
        [ -z "$has_trained" ] || requeue
        nodes=("${{all[@]}}")
    fi
    for count in {counts}; do ((count > ${{#nodes[@]}})) || break; done
    export {variable}="${{nodes[*]}}"
    if spare=$(printf '%s\\n' "${{nodes[@]}}" | grep -m1 -vxF "$host"); then
        # With %t, its output does not pass through this node, whose loss would then end it.
        srun --overlap --nodes=1 --ntasks=1 --cpus-per-task=1 --nodelist="$spare" \\
            --job-name=guard --output="$notes.guard-%t.out" bash -c "$guarding; guard" &
        guard=$!
        # srun has a child whose one job is to kill the step if srun is killed.
        (until pkill -KILL -P $guard; do kill -0 $guard && sleep 0.2 || break; done) &
    fi
    train --nodes="$count" --ntasks=$((count * {devices})) --ntasks-per-node={devices} \\
        --nodelist="$(IFS=,; echo "${{nodes[*]:0:count}}")"
    status=$?
    if [ -n "$spare" ]; then
        if is_host_down; then wait $guard; else kill $guard 2>/dev/null; fi
    fi
    has_trained=yes left=$(squeue -h -j "$job" -o %N)
    [ -z "$left" ] || [ -z "$allocated" ] || [ "$left" = "$allocated" ] || has_lost_node=yes
"""

_AFTER_TRAINING = """\
    read_notes
    next=$(cat "$notes.next" 2>/dev/null) && rm "$notes.next" || exit $status
    if [ "$next" = requeue ] || scontrol show job "$job" | grep -q ' PreemptTime=[0-9]'; then
        requeue
    fi
    [ $status != 140 ] || exit $status  # the warning of the time limit has ended a wrapper
    [ "$next" = again ] || [ -n "$has_lost_node" ] || exit $status
    has_lost_node=
done
"""


def commands(srun: list[str], command: str, counts: list[int], devices: int, exclude: str) -> str:
    """The script after its set-up. It runs `command` on as many nodes of `counts` as it can."""
    is_elastic, most = len(counts) > 1, counts[0]
    functions = _FUNCTIONS.format(
        fewest=counts[-1],
        exclude=shlex.quote(f"{exclude},") if exclude else "",
        resize=f'NumNodes="$fewest-{most}"' * is_elastic,
        srun=shlex.join(srun),
        command=command,
    )
    loop = _ELASTIC.format(counts=" ".join(map(str, counts)), devices=devices, variable=NODES)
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
