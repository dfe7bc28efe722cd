_target_: launcher.strategies.DDP
find_unused_parameters: true
static_graph: false
bucket_cap_mb: null
comm_hook:
  _target_: null
comm_state:
  _target_: null
comm_wrapper:
  _target_: null
model_averaging_period: null
