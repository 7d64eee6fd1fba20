"""Tiny random models in folders, as a hub would give them, and texts for them."""

import json
import random

import numpy as np
import pytest
import torch
import transformers
from PIL import Image
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

from runner.domains.language import Texts
from tests.support.runs import compose

SIZES = {"vocab_size": 260, "max_position_embeddings": 32, "hidden_size": 8, "num_hidden_layers": 2}
SIZES |= {"num_attention_heads": 2, "bos_token_id": 256, "eos_token_id": 256, "initializer_range": 0.3}
KINDS = {
    "gpt2": {"resid_pdrop": 0.0, "embd_pdrop": 0.0, "attn_pdrop": 0.0},
    "llama": {"intermediate_size": 12},
}
WORDS = ["the", "cat", "saw", "a", "dog", "café", "and", "ran"]


CHAT_TEMPLATE = (
    "{% for m in messages %}{{ m.role[0] }}:{{ m.content }}<stop>\n{% endfor %}"
    "{% if add_generation_prompt %}a:{% endif %}"
)
PARTS = "{% for p in m.content %}{{ '<image>' if p.type == 'image' else p.text }}{% endfor %}"
VISION = {"hidden_size": 8, "num_hidden_layers": 2, "num_attention_heads": 2}
VISION |= {"image_size": 8, "patch_size": 2, "initializer_range": 0.3}


def byte_tokenizer(*special, **options):
    """One token for each byte, then <end> as 256, <stop> as 257, and the `special` ones."""
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    core = Tokenizer(models.BPE({byte: number for number, byte in enumerate(alphabet)}, []))
    core.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    core.decoder = decoders.ByteLevel()
    core.add_special_tokens(["<end>", "<stop>", *special])
    return transformers.PreTrainedTokenizerFast(tokenizer_object=core, eos_token="<end>", **options)


def write_model(folder, kind, dtype=torch.float32, **sizes):
    byte_tokenizer(chat_template=CHAT_TEMPLATE).save_pretrained(folder)
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(kind, **SIZES | KINDS.get(kind, {}) | sizes)
    transformers.AutoModelForCausalLM.from_config(config).to(dtype).save_pretrained(folder)
    return folder


def write_vision_model(folder, kind, dtype=torch.float32, inner=12):
    """Writes an `idefics3`, which cuts an image into tiles, a `llava` or a `gemma3`, with its processor."""
    text = SIZES | {"vocab_size": 310, "max_position_embeddings": 256, "intermediate_size": inner}
    text |= {"model_type": "llama", "pad_token_id": 256}
    template = CHAT_TEMPLATE.replace("{{ m.content }}", PARTS)
    vision = VISION | {"intermediate_size": inner}
    square = {"height": 8, "width": 8}
    if kind == "idefics3":
        tiles = [f"<row_{row}_col_{column}>" for row in range(1, 7) for column in range(1, 7)]
        tokenizer = byte_tokenizer("<image>", "<global-img>", *tiles, pad_token="<end>")
        images = transformers.Idefics3ImageProcessorPil(
            size={"longest_edge": 16}, max_image_size={"longest_edge": 8}
        )
        processor = transformers.Idefics3Processor(images, tokenizer, image_seq_len=4, chat_template=template)
        sizes = {"vision_config": vision, "scale_factor": 2, "pad_token_id": 256, "image_token_id": 258}
    elif kind == "llava":
        tokenizer = byte_tokenizer("<image>", pad_token="<end>")
        images = transformers.CLIPImageProcessorPil(size={"shortest_edge": 8}, crop_size=square)
        strategy = {"vision_feature_select_strategy": "default", "num_additional_image_tokens": 1}
        processor = transformers.LlavaProcessor(images, tokenizer, 2, chat_template=template, **strategy)
        sizes = {"vision_config": vision | {"model_type": "clip_vision_model"}, "image_token_id": 258}
    else:
        names = {"boi_token": "<image>", "image_token": "<soft>", "eoi_token": "</image>"}
        tokenizer = byte_tokenizer(*names.values(), pad_token="<end>", extra_special_tokens=names)
        images = transformers.Gemma3ImageProcessorPil(size=square)
        processor = transformers.Gemma3Processor(images, tokenizer, template, image_seq_length=4)
        text |= {"model_type": "gemma3_text", "head_dim": 4, "num_key_value_heads": 1, "sliding_window": 8}
        sizes = {"vision_config": vision, "mm_tokens_per_image": 4, "image_token_index": 259}
    processor.save_pretrained(folder)
    torch.manual_seed(0)
    model = transformers.AutoModelForImageTextToText.from_config(
        transformers.AutoConfig.for_model(kind, text_config=text, **sizes)
    )
    for parameter in model.parameters():  # Gemma's projector starts at zero, which would hide the images.
        parameter.data += 0.1 * torch.randn_like(parameter)
    model.to(dtype).save_pretrained(folder)
    return folder


def write_lines(path, records):
    path.write_text("".join(json.dumps(each, ensure_ascii=False) + "\n" for each in records), "utf-8")
    return path


def write_conversations(path, num_images):
    """Writes a conversation for each entry of `num_images`. A second image comes in a second question."""
    generator, records = random.Random(0), []
    for line, count in enumerate(num_images):
        messages = []
        for turn in range(max(count, 1 + line % 2)):
            content = generator.choice(WORDS)
            if turn < count:
                name, shape = f"{path.stem}-{line}-{turn}.png", (generator.choice([6, 16]), 16, 3)
                pixels = np.random.default_rng([line, turn]).integers(256, size=shape, dtype=np.uint8)
                Image.fromarray(pixels).save(path.parent / name)
                content = [{"type": "image", "path": name}, {"type": "text", "text": content}]
            answer = generator.choice(WORDS)
            messages += [{"role": "user", "content": content}, {"role": "assistant", "content": answer}]
        records.append({"messages": messages})
    write_lines(path, records)
    return records


def write_pairs(path, count, seed=0):
    generator = random.Random(seed)

    def words():
        return " ".join(generator.choices(WORDS, k=generator.randint(1, 3)))

    records = [{"prompt": words(), "completion": " " + words()} for _ in range(count)]
    write_lines(path, records)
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


@torch.no_grad()
def chat_loss_by_transformers(model, name, records, folder):
    """The loss of one padded batch, which the processor makes. Each answer lies between `a:` and <stop>."""
    processor = transformers.AutoProcessor.from_pretrained(name)
    conversations = json.loads(json.dumps([record["messages"] for record in records]))
    options = {"padding": True, "padding_side": "right"}
    if hasattr(processor, "image_processor"):
        for message in (message for messages in conversations for message in messages):
            if isinstance(message["content"], str):
                message["content"] = [{"type": "text", "text": message["content"]}]
            elif "path" in (part := message["content"][0]):
                part["path"] = str(folder / part["path"])
        options = {"processor_kwargs": options}
    else:
        processor.pad_token, processor.padding_side = "<end>", "right"
    batch = processor.apply_chat_template(
        conversations, tokenize=True, return_dict=True, return_tensors="pt", **options
    )
    header = getattr(processor, "tokenizer", processor)("\na:").input_ids
    labels = torch.full_like(batch["input_ids"], -100)
    for row, ids in zip(labels, batch["input_ids"].tolist(), strict=True):
        for start in (place for place in range(3, len(ids)) if ids[place - 3 : place] == header):
            end = ids.index(257, start) + 1
            row[start:end] = torch.tensor(ids[start:end])
    return float(model(**batch, labels=labels).loss)


def texts(name, path, **options):
    """The source of a file, and each of its samples as text, with the labelled tokens in brackets."""
    source = Texts(train=str(path), tokenizer=str(name), **options).train
    return source, [source.show(index).partition("\n")[2] for index in range(len(source))]


def skip_without_the_hub(*names):
    for name in names:
        try:
            transformers.AutoModel.from_pretrained(name)
        except OSError:
            pytest.skip(f"{name} cannot be downloaded")
