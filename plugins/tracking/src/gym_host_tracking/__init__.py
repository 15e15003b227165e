"""The plugins `wandb` and `mlflow`, which log each finished evaluation to an experiment tracker."""
