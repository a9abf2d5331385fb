# Parameters, gradients and optimizer state are sharded over all ranks.
_target_: runner.strategies.fsdp.FSDP
reshard: auto   # free a block between its forward and backward pass; auto: from 25M parameters
meta: false     # only rank 0 builds the model with memory, and sends the others their shards
half: true      # with bf16 or fp16, gather weights in that type
whole: []       # patterns of blocks to shard together with the rest of the model, not alone
replicated: []  # patterns of parameters not to shard at all
