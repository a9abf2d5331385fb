import random

import pytest
from omegaconf import OmegaConf

from runner.config import frozen, masking
from runner.config.compose import Composer
from runner.config.plan import make_plan


def plan_for(folder, *overrides):
    return make_plan(Composer().compose(overrides), folder, overrides)


def test_any_text_survives_freezing():
    draw = random.Random(0)
    for _ in range(500):
        text = "".join(draw.choices(["${", "}", "\\", "a", "'", '"', "$", " ", ":"], k=draw.randint(1, 8)))
        assert OmegaConf.create(OmegaConf.to_yaml({"key": frozen.escape(text)})).key == text


def test_the_environment_is_read_on_the_node_alone(monkeypatch, tmp_path):
    monkeypatch.setenv("TOKEN", "at-launch")
    overrides = ["+vars.a=${oc.env:TOKEN}", "+model.b=${vars.a}/${hydra:runtime.output_dir}", "+model.c=${seed}"]
    plan = plan_for(tmp_path, *overrides, "hydra.job.env_copy=[TOKEN]")
    assert "at-launch" not in repr(plan.frozen) and plan.frozen["model"]["c"] == 0
    monkeypatch.setenv("TOKEN", "on-the-node")
    assert frozen.load(plan.frozen, on_node=True).model["b"] == f"on-the-node/{tmp_path}"
    assert masking.without_secrets("bad on-the-node", plan.frozen) == "bad ${oc.env:TOKEN}"


def test_any_argument_of_the_optimizer_can_be_set(tmp_path):
    assert plan_for(tmp_path, "optimizer.betas=[0.8,0.9]", "optimizer.eps=1e-6").config.optimizer["betas"] == [0.8, 0.9]


def test_the_plugins_keys_become_ours(tmp_path):
    keys = ["hydra/launcher=submitit_slurm", "hydra.launcher.nodes=2", "hydra.launcher.gres=gpu:v100:4"]
    config = plan_for(tmp_path, *keys, "hydra.launcher.partition=p").config
    assert (config.nodes, config.gpus, config.cluster.kind, config.cluster.gpu_type) == (2, 4, "slurm", "v100")
    with pytest.raises(ValueError, match="contradicts gpus=2"):
        plan_for(tmp_path, *keys, "gpus=2")


def test_a_sweeps_shortcut_composes_what_hydra_does():
    draw, composer = random.Random(0), Composer()
    choices = {
        "strategy": ["ddp", "fsdp"],
        "seed": ["1", "2"],
        "gpus": ["2", "[0,1]", "[3]"],
        "optimizer.betas": ["[0.8,0.9]", "[0.5,0.6]"],
        "vars": ["{}"],
        "train": ["{epochs:3}", "{steps:4}"],
        "weights": ["null", "'a b'", "${out}"],
    }
    for _ in range(12):
        overrides = [
            f"{key}={draw.choice(values)}" for key, values in choices.items() if key != "train" or draw.random() < 0.3
        ]
        short, full = (
            OmegaConf.to_container(c) for c in (composer.compose_alike(overrides, choices), composer.compose(overrides))
        )
        assert short | {"hydra": None} == full | {"hydra": None}
