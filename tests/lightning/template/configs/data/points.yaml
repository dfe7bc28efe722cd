_target_: tests.lightning.projects.Stored
data_dir: ${paths.data_dir}
batch_size: 4
