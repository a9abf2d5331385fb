# Every rank holds the whole model and optimizer.
_target_: runner.strategies.ddp.DDP
bucket_mb: 25  # gradients are sent in buckets of this size while the backward pass goes on
