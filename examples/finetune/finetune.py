"""Fine-tune a pretrained Hugging Face language model with LoRA, on a stream of text files.

    pip install transformers peft datasets
    cd examples/finetune
    python -m runner 'data.files=texts/*.txt' gpus=2 out=tuned  # add device=cpu to rehearse, or cluster=slurm
    python -m runner resume tuned strategy=zero1 gpus=4         # after a stop, on other hardware
    python -m runner export tuned format=hf to=adapter
    python finetune.py adapter "Once upon a time"               # load it back with PEFT

There must be at least data.shards files. With no internet, vars.model can name a folder that `save_pretrained` wrote.
"""

import glob
import sys

import datasets
import peft
from transformers import AutoModelForCausalLM, AutoTokenizer


def with_lora(name, rank, dropout):
    model = AutoModelForCausalLM.from_pretrained(
        name, use_cache=False, attn_pdrop=dropout, embd_pdrop=dropout, resid_pdrop=dropout
    )
    return peft.get_peft_model(model, peft.LoraConfig(r=rank, task_type="CAUSAL_LM", fan_in_fan_out=True))


def lines(files, name, max_length):
    tokenizer = AutoTokenizer.from_pretrained(name)
    stream = datasets.IterableDataset.from_text(sorted(glob.glob(files))).filter(
        lambda row: len(row["text"].split()) > 1
    )
    return stream.map(
        lambda row: tokenizer(row["text"], truncation=True, max_length=max_length), remove_columns=["text"]
    )


class Collate:
    def __init__(self, name):
        self.tokenizer = AutoTokenizer.from_pretrained(name)
        self.tokenizer.pad_token = self.tokenizer.eos_token

    def __call__(self, rows):
        batch = self.tokenizer.pad(rows, return_tensors="pt")
        batch["labels"] = batch["input_ids"].masked_fill(batch["attention_mask"] == 0, -100)
        return batch


def task(model, batch):
    # The model's loss is a mean over the tokens that it predicts: all but each line's first.
    return {"loss": model(**batch).loss, "count": (batch["labels"][:, 1:] != -100).sum()}


if __name__ == "__main__":
    folder, prompt = sys.argv[1:]
    model = peft.AutoPeftModelForCausalLM.from_pretrained(folder)
    tokenizer = AutoTokenizer.from_pretrained(model.peft_config["default"].base_model_name_or_path)
    print(tokenizer.decode(model.generate(**tokenizer(prompt, return_tensors="pt"), max_new_tokens=20)[0]))
