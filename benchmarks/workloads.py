"""The models and data that every contender trains, and one probe that times them all the same way.

The zoo's two model files are loaded by path, so that the rivals do not pay for importing the runner's package.
"""

import io
import json
import os
import runpy
import time
from pathlib import Path

import torch
from torch.nn import functional
from torch.optim.optimizer import register_optimizer_step_post_hook
from torch.utils.data import Dataset, TensorDataset

ZOO = Path(os.environ["BENCHMARK_ZOO"])
JOB = json.loads(os.environ["BENCHMARK_JOB"])
STEPS, BATCH, RATE = JOB["steps"], JOB["batch"], JOB["rate"]
losses = []


def model():
    torch.manual_seed(0)
    file, name = ("gpt.py", "GPT") if "context" in JOB["model"] else ("models.py", "MLP")
    built = runpy.run_path(str(ZOO / file))[name](**JOB["model"])
    if int(os.environ.get("RANK", os.environ.get("LOCAL_RANK", 0))) == 0:
        Probe(built)
    return built


def data():
    """One epoch is the whole run. Tokens count upwards; points are labelled by a linear map."""
    generator, samples = torch.Generator().manual_seed(1), JOB.get("samples", STEPS * BATCH)
    if "context" in JOB["model"]:
        strides = torch.randint(1, 4, (samples, JOB["model"]["context"] + 1), generator=generator)
        tokens = strides.cumsum(1) % JOB["model"]["vocabulary"]
        tensors = TensorDataset(tokens[:, :-1].contiguous(), tokens[:, 1:].contiguous())
    else:
        points = torch.randn(samples, JOB["model"]["inputs"], generator=generator)
        tensors = TensorDataset(points, (points[:, :16] @ torch.randn(16, 10, generator=generator)).argmax(1))
    if JOB.get("kind") == "table":
        import datasets

        columns = dict(zip(("inputs", "targets"), (tensor.numpy() for tensor in tensors.tensors), strict=True))
        return datasets.Dataset.from_dict(columns).with_format("torch")
    return {"python": OneByOne, "batched": Batched, "jpeg": Jpegs}.get(JOB.get("kind"), lambda same: same)(tensors)


def loss_alone(model, batch):
    """The rivals' work. The shipped task also counts its targets and measures accuracy."""
    return loss_of(model(batch[0]), batch[1])


def by_column(model, batch):
    return loss_of(model(batch["inputs"]), batch["targets"])


class OneByOne(Dataset):
    """A plain Python dataset."""

    def __init__(self, rows):
        self.rows = rows

    def __len__(self):
        return len(self.rows)

    def __getitem__(self, index):
        return self.rows[index]


class Batched(OneByOne):
    """Each call waits, as if on a database."""

    def __getitem__(self, index):
        return self.__getitems__([index])[0]

    def __getitems__(self, indices):
        time.sleep(1e-4)
        return [self.rows[index] for index in indices]


class Jpegs(OneByOne):
    """Decodes a picture, and crops and flips it at random."""

    def __init__(self, rows):
        from PIL import Image

        self.rows, self.open = rows, Image.open
        Image.effect_noise((160, 160), 40).convert("RGB").save(file := io.BytesIO(), "jpeg")
        self.picture = file.getvalue()

    def __getitem__(self, index):
        left, top = torch.randint(32, (2,)).tolist()
        crop = self.open(io.BytesIO(self.picture)).crop((left, top, left + 128, top + 128)).resize((8, 8)).convert("L")
        pixels = torch.frombuffer(bytearray(crop.tobytes()), dtype=torch.uint8) / 255
        return self.rows[index][0] + (pixels.flip(0) if torch.rand(()) < 0.5 else pixels), self.rows[index][1]


def loss_of(logits, targets):
    loss = functional.cross_entropy(logits.flatten(0, -2), targets.flatten())
    losses.append(loss.detach())
    return loss


class Probe:
    """Notes when each step's forward pass begins and its optimizer ends, on rank 0, and reports at the last step."""

    def __init__(self, built):
        self.began, self.ended, self.sent = [], [], []
        self.warm = STEPS // 5
        built.register_forward_pre_hook(torch.compiler.disable(self.before) if JOB["compile"] else self.before)
        if "save_every" in JOB:
            register_optimizer_step_post_hook(self.after)

    def before(self, module, inputs):
        if not module.training:
            return
        if len(self.began) in (self.warm, STEPS - 1):
            if inputs[0].is_cuda:
                torch.cuda.synchronize()
            loopback = next(line for line in Path("/proc/net/dev").read_text().splitlines() if "lo:" in line)
            self.sent.append(int(loopback.split()[1]))
        self.began.append(time.perf_counter())
        if len(self.began) == STEPS:
            self.report()

    def after(self, *_):
        self.ended[len(self.began) - 1 :] = [time.perf_counter()]  # ZeRO steps two optimizers; the later counts

    def report(self):
        timed, every = STEPS - 1 - self.warm, JOB.get("save_every") or STEPS
        recent = losses[-(STEPS // 5) :]
        figures = {
            "step_ms": (self.began[-1] - self.began[self.warm]) / timed * 1000,
            "bytes": (self.sent[1] - self.sent[0]) / timed,
            "stalls": [self.began[step] - self.ended[step - 1] for step in range(every, STEPS, every)],
            "loss": float(sum(recent) / len(recent)) if recent else None,
        }
        Path(os.environ["BENCHMARK_REPORT"]).write_text(json.dumps(figures))
