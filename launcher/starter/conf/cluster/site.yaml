# Your SLURM site, in SLURM's own names and formats. Nodes and GPUs come from hardware.*.
partition: null  # the default one
account: null
time: "01:00:00"
mem: null  # such as 64G
setup: []  # shell lines, such as "module load cuda"
