_target_: launcher.clusters.Slurm
