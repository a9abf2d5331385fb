_target_: runner.training.schedulers.cosine
warmup_steps: null  # by default a twentieth of the run
final_ratio: 0.1    # the last rate over the highest
