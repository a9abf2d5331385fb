"""Jobs to time at a size `n` and at ten times that: commands, of which the last is timed. "!" marks another program."""

JOB = "data=synthetic device=cpu gpus=2 out=run"
LAYERS = f"{JOB} train.steps=10 model.width=1024 model.depth={{n}}"  # of a million parameters each
STEPS = f"{JOB} data.samples=640000 train.steps={{n}}"
ROWS = f"{JOB} train.steps=1 eval.batch_size=1024"
PHASES = "phases.a.parameters='1.*' phases.b.parameters='*'"
ADAFACTOR = "optimizer.groups.m.match='*' optimizer.groups.m.ndim=2 optimizer.groups.m._target_=torch.optim.Adafactor"

GROWING = {
    "samples": (200_000, f"{JOB} train.steps=50 data.samples={{n}}"),
    "steps": (1000, STEPS),
    "steps, each logged": (1000, f"{STEPS} log.every_steps=1"),
    "steps, each sent to MLflow": (100, f"{STEPS} log.every_steps=1 tracker=mlflow tracker.uri=sqlite:///mlflow.db"),
    "checkpoints, all kept": (100, f"{STEPS} checkpoint.keep_every_steps=1"),
    "resume among as many checkpoints": (
        100,
        f"{STEPS} checkpoint.keep_every_steps=1",
        "resume run train.steps={more}",
    ),
    "narrow layers": (100, f"{JOB} train.steps=10 model.width=8 model.depth={{n}}"),
    "narrow layers, zero1": (100, f"{JOB} train.steps=10 model.width=8 model.depth={{n}} strategy=zero1"),
    "narrow layers, fsdp": (100, f"{JOB} train.steps=10 model.width=8 model.depth={{n}} strategy=fsdp"),
    "million parameters": (5, LAYERS),
    "the same, two phases": (5, f"{LAYERS} {PHASES}"),
    "the same, fsdp with a hook and EMA": (5, f"{LAYERS} strategy=fsdp ema.decay=0.9 hooks.a._target_=sources.clamp"),
    "the same, fsdp with Adafactor": (5, f"{LAYERS} strategy=fsdp {ADAFACTOR}"),
    "the same, `verify`": (5, f"verify {LAYERS}"),
    "the same, `evaluate`": (5, LAYERS, "evaluate run"),
    "the same, `export`": (5, LAYERS, "export run to=file"),
    "the same, `branch`": (5, LAYERS, "branch run from=10 train.steps=11 optimizer.lr=0.1"),
    "the same, `resume`": (5, LAYERS, "resume run train.steps=11"),
    "samples in `evaluate`": (100_000, ROWS, "evaluate run data.val.samples={n}"),
    **{
        f"rows of `predict`, {ending}": (100_000, ROWS, f"predict run to=rows.{ending} data.val.samples={{n}}")
        for ending in ("safetensors", "jsonl", "csv")
    },
    "MB of text": (100, "! truncate -s {n}M text", "experiment=gpt gpus=2 device=cpu train.steps=5 data.path=text"),
    "source files": (500, "! sh -c 'for n in $(seq {n}); do echo > m$n.py; done'", f"{JOB} train.steps=1"),
    "runs in a sweep": (10, f"-m {JOB} gpus=1 train.steps=50 seed=range({{n}})"),
}
