"""A sharded stream, a pretrained model and a counter of file operations, for the runner to build by name."""

import glob
import os
import sys
import time

import psutil
import torch


def stream(shuffled=False):
    import datasets

    datasets.config.SLEEP_TIME_ON_THREADS_SHUTDOWN = 0
    rows = datasets.IterableDataset.from_parquet(sorted(glob.glob("*.parquet")))
    return rows.shuffle(seed=0, buffer_size=100, max_buffer_input_shards=1) if shuffled else rows


def numbers(rows):
    values = torch.tensor([[float(row["value"])] for row in rows])
    return values, values


def gpt2(lora):
    import peft
    import transformers

    model = transformers.AutoModelForCausalLM.from_pretrained("openai-community/gpt2", use_cache=False)
    return peft.get_peft_model(model, peft.LoraConfig(fan_in_fan_out=True)) if lora else model


def tokens():
    return [(torch.arange(8), torch.arange(8))] * 8


class FileOperations:
    """A hook that has each rank count those on the run's folder, from the tenth step on."""

    def __init__(self, last):
        self.steps, self.last, self.count = 0, last, 0
        sys.addaudithook(self.note)

    def note(self, event, arguments):
        self.count += event in (
            "open",
            "os.listdir",
            "os.scandir",
            "os.rename",
            "os.remove",
            "os.mkdir",
        ) and "/run" in str(arguments[0])

    def __call__(self, model):
        self.steps += 1
        time.sleep(0.02)
        if self.steps == 10:
            self.count, self.began = 0, time.monotonic()
        if self.steps == self.last:
            with open(f"operations-{os.environ['RANK']}", "w") as file:
                print(self.count / (time.monotonic() - self.began), file=file)


def memory_of(process):
    """What a command's processes hold together, in MB, with shared pages counted once."""
    total = 0
    for each in psutil.Process(process.pid).children(recursive=True):
        try:
            total += each.memory_full_info().pss
        except psutil.Error:
            continue
    return total / 1e6


def clamp(model):
    """A hook."""
    for parameter in model.parameters():
        parameter.clamp_(-1, 1)
