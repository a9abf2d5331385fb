"""Experiments, as data that both the runner and tests/plain.py can read."""


def lab(name, **arguments):
    return {"_target_": f"lab.{name}", **arguments}


def case(base=None, **changes):
    base = base or BASE
    merged = {key: base.get(key, {}) | changes[key] for key in ("train", "data") if key in changes}
    return base | changes | merged


BASE = {
    "model": lab("Net"),
    # 37 = 4 x 9 + 1: batches do not divide among ranks, and the last is smaller than the rank count.
    "data": {"train": lab("points", n=37), "val": lab("points", n=19, seed=1)},
    "task": lab("classify"),
    "optimizer": {"_target_": "torch.optim.AdamW", "lr": 0.01, "weight_decay": 0.1},
    "train": {"batch_size": 9, "epochs": 2},
    "log": {"every_steps": 1},
}
SGD = {"_target_": "torch.optim.SGD", "lr": 0.05, "momentum": 0.9, "weight_decay": 0.05}
COSINE = {"_target_": "runner.training.schedulers.cosine", "warmup_steps": 3, "final_ratio": 0.1}
SENTENCES = {"train": lab("sentences", n=28), "val": lab("sentences", n=13, seed=1), "collate": lab("pad")}

CASES = {
    # SGD shows a gradient of the wrong scale, which Adam would hide.
    "clipped": case(optimizer=SGD, scheduler=COSINE, train={"steps": 12, "clip_norm": 0.8}),
    "groups": case(
        optimizer=BASE["optimizer"] | {"no_decay": True, "groups": {"head": {"match": "head.*", "lr": 0.1}}},
        scheduler={"_target_": "torch.optim.lr_scheduler.StepLR", "step_size": 1, "gamma": 0.5, "interval": "epoch"},
        train={"shuffle": False, "drop_last": True},
        activation_checkpointing=True,
    ),
    "padded": case(model=lab("Speller"), data=SENTENCES, task=lab("spell"), optimizer=SGD, blocks=["layers.[02]"]),
    "bucketed": case(model=lab("Speller"), data=SENTENCES | {"sampler": lab("ByLength")}, task=lab("spell")),
    "awkward": case(model=lab("Awkward"), train={"clip_norm": 1.0}),
    "seldom": case(model=lab("Awkward"), optimizer=SGD, train={"batch_size": 5, "micro_batch_size": 1}),
    "experts": case(model=lab("Experts"), train={"batch_size": 4}),
    "choosy": case(model=lab("Choosy"), train={"batch_size": 4}),
    "boxing": case(model=lab("Boxing"), task=lab("classify_in_a_mapping"), optimizer=SGD),
    "recomputing": case(model=lab("Recomputing"), optimizer=SGD),
    "penalised": case(task=lab("penalised"), optimizer=SGD),
    "lazy": case(model=lab("lazy")),
    "contrastive": case(task=lab("contrast"), optimizer=SGD),
    "gathered": case(task=lab("after_gather"), optimizer=SGD),
    "augmented": case(data={"train": lab("Augmented", n=37), "sampler": lab("balanced")}, train={"workers": 2}),
    "replaying": case(data={"train": lab("Replaying", n=37)}),
    "stream": case(data={"train": lab("Stream", n=37), "val": lab("Stream", n=10)}, train={"workers": 1}),
    "endless": case(data={"train": lab("Stream", n=20, endless=True)}, train={"steps": 7}),
    "overfitting": case(
        task=lab("with_scores"),
        data={"test": lab("points", n=23, seed=2)},
        eval={"metrics": {"auc": {"_target_": "torchmetrics.AUROC", "task": "multiclass", "num_classes": 3}}},
        optimizer=SGD | {"lr": 0.1, "weight_decay": 0.0},
        scheduler={"_target_": "torch.optim.lr_scheduler.ReduceLROnPlateau", "factor": 0.5, "patience": 0},
        train={"epochs": 30, "patience": 3, "batch_size": 13},
    ),
}

# Long enough to be stopped in the middle.
LONG = case(
    data={"train": lab("Augmented", n=37)},
    scheduler=COSINE,
    train={"steps": 60, "clip_norm": 1.0},
    checkpoint={"every_steps": 4},
)


def own(name, **arguments):
    return {"_target_": f"recipes.{name}", **arguments}


def torch_node(name, **arguments):
    return {"_target_": f"torch.optim.{name}", **arguments}


def recipe(**changes):
    return case(case(optimizer=SGD, train={"steps": 10}), **changes)


def gan(critic_loss):
    adam = torch_node("Adam", lr=0.01, betas=[0.5, 0.9], eps=1e-4)
    critic = {"parameters": "critic.*", "task": own(critic_loss), "clip_norm": 0.3}
    generator = {"parameters": ["generator.*", "widen.*"], "task": own("generator_loss"), "every": 2, "optimizer": adam}
    return recipe(model=own("GAN"), phases={"critic": critic, "generator": generator}, train={"micro_batch_size": 2})


WARM = [torch_node("lr_scheduler.LinearLR", total_iters=3), torch_node("lr_scheduler.CosineAnnealingLR", T_max=20)]
LBFGS = torch_node("LBFGS", max_iter=3, line_search_fn="strong_wolfe")
MUON = torch_node("Muon", lr=0.02, ns_steps=1) | {"match": "blocks.*", "ndim": 2}
RECIPES = {
    "gan": gan("critic_loss"),
    "penalty": gan("penalised_critic_loss"),
    "lbfgs": recipe(
        model=own("Precise"), phases={"sgd": {"until_step": 3}, "newton": {"from_step": 3, "optimizer": LBFGS}}
    ),
    "unfreezing": recipe(
        phases={"head": {"parameters": "head.*", "until_step": 4}, "all": {"from_step": 4}},
        scheduler=torch_node("lr_scheduler.SequentialLR", schedulers=WARM, milestones=[3]),
    ),
    "muon": recipe(optimizer=SGD | {"groups": {"matrices": MUON}}, scheduler=WARM[1], train={"clip_norm": 0.5}),
    "adafactor": recipe(optimizer=torch_node("Adafactor", lr=0.05)),
    "unit": recipe(optimizer=own("Unit", lr=0.5)),
    "sharp": recipe(optimizer=own("Sharp", lr=0.1)),
    "hooked": recipe(model=own("Pair"), task=own("distil"), hooks={"follow": own("Follow")}, ema={"decay": 0.8}),
    "writing": recipe(model=own("Pair"), task=own("distil_and_follow")),
    "pruned": recipe(
        model=own("Pruned"),
        hooks={"regrow": own("Regrow")},
        activation_checkpointing=True,
        checkpoint={"every_steps": 2},
    ),
    "tempered": recipe(model=own("Caching"), task=own("Tempered"), ema={"decay": 0.5}),
}
OTHERS_OPTIMIZERS = {
    "lamb": recipe(optimizer={"_target_": "pytorch_optimizer.Lamb", "lr": 0.02}),
    "prodigy": recipe(optimizer={"_target_": "prodigyopt.Prodigy", "d0": 0.01}),
    "madgrad": recipe(optimizer={"_target_": "madgrad.MADGRAD", "lr": 0.01}),
    "schedulefree": recipe(optimizer={"_target_": "schedulefree.AdamWScheduleFree", "lr": 0.02}),
}
