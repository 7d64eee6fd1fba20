"""Tiny random models in folders, as a hub would give them, and texts for them."""

import json
import random

import pytest
import torch
import transformers
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

from tests.support.runs import compose

SIZES = {"vocab_size": 260, "max_position_embeddings": 32, "hidden_size": 8, "num_hidden_layers": 2}
SIZES |= {"num_attention_heads": 2, "bos_token_id": 256, "eos_token_id": 256, "initializer_range": 0.3}
KINDS = {
    "gpt2": {"resid_pdrop": 0.0, "embd_pdrop": 0.0, "attn_pdrop": 0.0},
    "llama": {"intermediate_size": 12},
    "bloom": {},
}
WORDS = ["the", "cat", "saw", "a", "dog", "café", "and", "ran"]


def write_model(folder, kind, dtype=torch.float32):
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    tokenizer = Tokenizer(models.BPE({byte: number for number, byte in enumerate(alphabet)}, []))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    transformers.PreTrainedTokenizerFast(tokenizer_object=tokenizer, eos_token="<end>").save_pretrained(
        folder
    )
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(kind, **SIZES, **KINDS[kind])
    transformers.AutoModelForCausalLM.from_config(config).to(dtype).save_pretrained(folder)
    return folder


def write_pairs(path, count, seed=0):
    generator = random.Random(seed)

    def words():
        return " ".join(generator.choices(WORDS, k=generator.randint(1, 3)))

    records = [{"prompt": words(), "completion": " " + words()} for _ in range(count)]
    path.write_text("".join(json.dumps(each, ensure_ascii=False) + "\n" for each in records), "utf-8")
    return records


def config(run_dir, model, train, *keys, val=None):
    names = [
        f"model.name={model}",
        f"data.tokenizer={model}",
        f"data.train={train}",
        f"data.val={val or train}",
    ]
    short = ["data.max_length=32", "training.batch_size=5", "training.steps=3", "logging.every_steps=1"]
    return compose(run_dir, "experiment=language", *names, *short, "schedule.start_lr=0.01", *keys)


@torch.no_grad()
def loss_by_transformers(name, records):
    """The mean over the completions' tokens, from one padded batch."""
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    model = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    prompts = [tokenizer(record["prompt"]).input_ids for record in records]
    ends = [[*tokenizer(record["completion"]).input_ids, tokenizer.eos_token_id] for record in records]

    def padded(rows, value):
        return torch.nn.utils.rnn.pad_sequence(list(map(torch.tensor, rows)), True, value)

    rows = [prompt + end for prompt, end in zip(prompts, ends, strict=True)]
    labels = [[-100] * len(prompt) + end for prompt, end in zip(prompts, ends, strict=True)]
    mask = padded([[1] * len(row) for row in rows], 0)
    return float(model(padded(rows, 0), attention_mask=mask, labels=padded(labels, -100)).loss)


def skip_without_the_hub(*names):
    for name in names:
        try:
            transformers.AutoModel.from_pretrained(name)
        except OSError:
            pytest.skip(f"{name} cannot be downloaded")
