_target_: launcher.loggers.MLflow
tracking_uri: null  # $MLFLOW_TRACKING_URI
experiment: null  # $MLFLOW_EXPERIMENT_NAME, or else "launcher"
name: null
tags: null
