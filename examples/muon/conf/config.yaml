# The shipped GPT, with Muon (Jordan et al. 2024) for the matrices of its blocks, and AdamW for the embeddings,
# the norms and the biases.
#
#     cd examples/muon
#     python -m runner gpus=2 device=cpu strategy=fsdp
#
# The experiment's schedule scales both rates. Muon's is logged as lr/matrices.
defaults: [runner_base, {override experiment: gpt}, _self_]

optimizer:
  groups:
    matrices: {match: "blocks.*", ndim: 2, _target_: torch.optim.Muon, lr: 0.02, weight_decay: 0.0}
