# MLflow: pip install mlflow.
_target_: runner.training.trackers.MLflow
project: runner  # the experiment
uri: null        # the tracking URI; by default MLflow's own
