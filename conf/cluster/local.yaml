_target_: launcher.clusters.Local
