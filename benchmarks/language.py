"""Fine-tunes a hub model with the runner and with Hugging Face's Trainer, on the same batches, in turns.

Needs `accelerate`. The texts are the paragraphs of Python's reference manual.
"""

import argparse
import itertools
import json
import pydoc_data.topics
import statistics
import sys
import tempfile
import time
from pathlib import Path

from measure import print_header, print_row, runner, script

LENGTH, STEPS = 128, 7


def write_texts(folder, name):
    """Pieces of equal length, and whole paragraphs that fit."""
    import transformers

    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    text = "\n\n".join(pydoc_data.topics.topics.values())
    (folder / "equal.txt").write_text(text[:100_000], "utf-8")
    paragraphs = [" ".join(part.split()) for part in text.split("\n\n") if part.strip()]
    fitting = [each for each in paragraphs if len(tokenizer(each, verbose=False).input_ids) < LENGTH]
    (folder / "mixed.jsonl").write_text("".join(json.dumps({"text": each}) + "\n" for each in fitting))


def ours(run, name, file, *keys):
    """Seconds a step, and the batches."""
    from runner.domains.language import Texts

    data = [
        f"model.name={name}",
        f"data.train={file}",
        f"data.max_length={LENGTH}",
        "diagnostics.samples=true",
    ]
    quiet = ["logging.plots=false", "logging.tensorboard=false", "checkpoint.every_steps=null"]
    seconds = runner(run, STEPS, "experiment=language", *data, *quiet, *keys)["step"]
    source = Texts(train=str(file), tokenizer=name, max_length=LENGTH).train
    steps = map(json.loads, (run / "samples.jsonl").read_text().splitlines())
    return seconds, [[each.tokens.tolist() for each in source.read(step["ids"])] for step in steps]


def trainer(name, file):
    """With its defaults, and each batch padded to its longest sample."""
    import transformers

    batches, ends = json.loads(Path(file).read_text()), []
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    tokenizer.pad_token = tokenizer.eos_token

    class Clock(transformers.TrainerCallback):
        def on_step_end(self, *arguments, **keywords):
            ends.append(time.perf_counter())

    arguments = transformers.TrainingArguments(
        Path(file).parent / "trainer",
        per_device_train_batch_size=len(batches[0]),
        max_steps=len(batches),
        train_sampling_strategy="sequential",
        save_strategy="no",
        report_to="none",
    )
    transformers.Trainer(
        transformers.AutoModelForCausalLM.from_pretrained(name),
        arguments,
        transformers.DataCollatorForSeq2Seq(tokenizer),
        [{"input_ids": ids, "labels": ids} for ids in itertools.chain(*batches)],
        callbacks=[Clock()],
    ).train()
    print(json.dumps({"step": (ends[-1] - ends[0]) / (len(ends) - 1)}))


def compare(folder, name, file, rounds, *keys):
    times = []
    for _ in range(rounds):
        with tempfile.TemporaryDirectory() as run:
            seconds, batches = ours(Path(run), name, folder / file, *keys)
        (folder / "batches.json").write_text(json.dumps(batches))
        theirs = script(sys.executable, "language.py", "--model", name, "--trainer", folder / "batches.json")
        times.append((theirs["step"], seconds))
    tokens = sum(len(ids) for batch in batches[1:] for ids in batch) / (len(batches) - 1)
    ratios = [theirs / seconds for theirs, seconds in times]
    rates = (tokens / statistics.median(column) for column in zip(*times, strict=True))
    print_row(
        " ".join([file, *keys]), *rates, statistics.median(ratios), f"{min(ratios):.2f}–{max(ratios):.2f}"
    )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="distilbert/distilgpt2")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--trainer", help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.trainer:
        sys.exit(trainer(options.model, options.trainer))
    print_header("Texts", "Trainer, tokens a second", "Ours", "Ratio", "Range")
    with tempfile.TemporaryDirectory() as scratch:
        write_texts(Path(scratch), options.model)
        for file, *keys in [["equal.txt"], ["mixed.jsonl", "data.packing=false"], ["mixed.jsonl"]]:
            compare(Path(scratch), options.model, file, options.rounds, *keys)
