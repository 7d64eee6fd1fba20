"""The command `generate` and `validation.prompts`, against the plainest greedy loop."""

import ast
import html
import json
import re
import shutil
import signal
import sys
from pathlib import Path
from unittest.mock import MagicMock

import pytest
import torch
import transformers
from PIL import Image
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from tensorboard.plugin_util import markdown_to_safe_html

import runner
from runner.cli.main import main
from runner.contracts import Answer, Decoding, Prompt
from tests.domains.language.harness import (
    CHAT_TEMPLATE,
    config,
    write_conversations,
    write_lines,
    write_model,
)
from tests.support import compared
from tests.support.devices import ON_DEVICE
from tests.support.runs import TINY_DARCY, assert_same_bits, compose, summary, train_all

PROMPTS = ["the cat", {"prompt": "a café, and", "max_new_tokens": 5}]


def asking(prompts, configured):
    return configured | {"validation": configured["validation"] | {"prompts": prompts}}


def logged(run):
    """The answers in `run.log`, by step and name."""
    text = r"""('(?:[^'\\]|\\.)*'|"(?:[^"\\]|\\.)*")"""
    lines = re.findall(
        rf"step (\d+)\S* (\S*prompts/\d+) {text} -> {text}", (run / "run.log").read_text("utf-8")
    )
    return {(int(step), name): ast.literal_eval(answer) for step, name, _, answer in lines}


@torch.no_grad()
def greedy_tokens(model, ids, count, ends=(256, 257)):
    new = []
    while len(new) < count and (token := int(model(torch.tensor([ids + new]))[0, -1].argmax())) not in ends:
        new.append(token)
    return new


def greedy(run, source, text, count=128, **choice):
    tokenizer = transformers.AutoTokenizer.from_pretrained(source)
    ids = tokenizer(text).input_ids
    return tokenizer.decode(greedy_tokens(runner.load(run, **choice), ids, min(count, 32 - len(ids))))


@pytest.fixture
def generate(capsys):
    def call(*arguments, status=0, device=("training.device=cpu",)):
        capsys.readouterr()
        found = main(["generate", *map(str, arguments), *device])
        out, err = capsys.readouterr()
        assert found == status, err
        return out.removesuffix("\n"), err

    return call


@pytest.mark.slow
def test_the_command_and_the_log_give_the_greedy_answer_of_the_chosen_weights(hub, pairs, tmp_path, generate):
    source, run = shutil.copytree(hub["llama"], tmp_path / "source"), tmp_path / "run"
    settings = {"do_sample": True, "temperature": 5.0, "repetition_penalty": 9.0, "eos_token_id": 256}
    (source / "generation_config.json").write_text(json.dumps(settings))
    keys = ["training.ema_decay=0.9", "best.keep=1", "checkpoint.every_steps=1", "validation.every_steps=1"]
    runner.run(asking(PROMPTS, config(run, source, pairs[0], *keys, "schedule.start_lr=0.1")))
    shutil.rmtree(source)
    pairs[0].unlink()
    first, answers = run / "checkpoints/step_00000001", logged(run)
    assert len(answers) == 6 and answers[1, "prompts/0"] != answers[3, "prompts/0"]
    assert generate(run, "prompt=the cat")[0] == answers[3, "prompts/0"]
    assert answers[3, "prompts/0"] == greedy(run, hub["llama"], "the cat")
    for arguments in ([first], [run, f"weights={first}"]):
        assert generate(*arguments, "prompt=the cat")[0] == answers[1, "prompts/0"]
    for weights in ("best", "ema"):
        expected = greedy(run, hub["llama"], "the cat", weights=weights)
        assert generate(run, "prompt=the cat", f"weights={weights}")[0] == expected
    text, told = generate(first, "prompt=a café, and", "max_new_tokens=5")
    assert text == answers[1, "prompts/1"] == greedy(first, hub["llama"], "a café, and", 5)
    assert told == "The answer is cut off by max_new_tokens=5.\n"


def test_an_answer_ends_at_a_published_end_token_or_the_last_position(hub, pairs, tmp_path, generate):
    source, tokenizer = tmp_path / "source", transformers.AutoTokenizer.from_pretrained(hub["gpt2"])
    runner.run(config(tmp_path / "a", hub["gpt2"], pairs[0], "training.steps=0"))
    tokens = greedy_tokens(runner.load(tmp_path / "a"), tokenizer("the cat").input_ids, 25)
    cut = "The answer is cut off by the model's 32 positions.\n"
    assert generate(tmp_path / "a", "prompt=the cat") == (tokenizer.decode(tokens), cut)
    assert "none of the model's 32 positions" in generate(tmp_path / "a", f"prompt={'a' * 32}", status=2)[1]
    assert "gives no token" in generate(tmp_path / "a", "prompt=", status=2)[1]
    assert "Give chat=true" in generate(tmp_path / "a", "prompt=a", "system=b", status=2)[1]
    end = next(token for token in tokens if token != tokens[0])
    shutil.copytree(hub["gpt2"], source)
    (source / "generation_config.json").write_text(json.dumps({"eos_token_id": [256, end]}))
    runner.run(config(tmp_path / "b", source, pairs[0], "training.steps=0"))
    assert generate(tmp_path / "b", "prompt=the cat") == (tokenizer.decode(tokens[: tokens.index(end)]), "")


def test_a_conversation_goes_through_the_template_of_the_training(hub, tmp_path, generate):
    turns = [{"role": "user", "content": "cat"}, {"role": "assistant", "content": "dog"}]
    path = write_lines(tmp_path / "chats.jsonl", [{"messages": turns}])
    configured = config(run := tmp_path / "run", hub["llama"], path, "training.steps=1")
    configured["data"]["chat_template"] = CHAT_TEMPLATE.replace("\n", "|")
    runner.run(asking([{"prompt": "the", "system": "ran"}], configured))
    cases = {"u:the<stop>|a:": [], "the": ["chat=false"], "s:ran<stop>|u:the<stop>|a:": ["system=ran"]}
    expected = {text: greedy(run, hub["llama"], text) for text in cases}
    assert {text: generate(run, "prompt=the", *keys)[0] for text, keys in cases.items()} == expected
    assert len(set(expected.values())) == 3 and logged(run)[1, "prompts/0"] == [*expected.values()][-1]


def test_an_answer_ends_with_the_assistants_turn(hub, tmp_path, generate):
    turns = [{"role": "user", "content": "cat"}, {"role": "assistant", "content": "dog"}]
    path = write_lines(tmp_path / "chats.jsonl", [{"messages": turns}])
    runner.run(config(tmp_path / "run", hub["llama"], path, "training.steps=40", "schedule.start_lr=0.1"))
    assert generate(tmp_path / "run", "prompt=cat") == ("dog", "")


def with_images(source, tmp_path, name, *keys):
    """A run whose two prompts have two images and none, and the keys of `generate` for the first."""
    write_conversations(path := tmp_path / "chats.jsonl", [1, 2, 0])
    images = [str(tmp_path / f"chats-1-{turn}.png") for turn in (0, 1)]
    prompts = [{"prompt": "cat", "image": each, "max_new_tokens": 6} for each in (images, [])]
    configured = config(tmp_path / name, source, path, "data.max_length=null", "training.steps=1", *keys)
    return asking(prompts, configured), ["prompt=cat", f"image=[{','.join(images)}]", "max_new_tokens=6"]


@pytest.mark.parametrize("kind", ["idefics3", "llava", "gemma3"])
def test_a_model_sees_the_images_as_in_transformers(vision_hub, tmp_path, generate, kind):
    configured, keys = with_images(vision_hub[kind], tmp_path, "run", "training.precision=fp64")
    runner.run(configured)
    processor = transformers.AutoProcessor.from_pretrained(vision_hub[kind])
    images = [[Image.open(tmp_path / f"chats-1-{turn}.png") for turn in (0, 1)]]
    inputs = processor(text=["u:<image><image>cat<stop>\na:"], images=images, return_tensors="pt")
    model = runner.load(tmp_path / "run").model
    ids = model.generate(**inputs.to(torch.float64), max_new_tokens=6, eos_token_id=[256, 257])
    expected = processor.decode(ids[0, inputs.input_ids.shape[1] :])
    answers = logged(tmp_path / "run")
    assert generate(tmp_path / "run", *keys)[0] == answers[1, "prompts/0"] == expected
    assert expected != answers[1, "prompts/1"]
    (tmp_path / "damaged.png").write_text("no picture")
    told = generate(tmp_path / "run", "prompt=a", f"image={tmp_path}/damaged.png", status=2)[1]
    assert "damaged.png cannot be read" in told


def test_without_a_cache_the_images_are_encoded_once(vision_hub, tmp_path):
    configured, _ = with_images(vision_hub["gemma3"], tmp_path, "run", "training.steps=0")
    runner.run(configured)
    model, encoder = runner.load(tmp_path / "run"), MagicMock(return_value=None)
    model.model.base_model.vision_tower.register_forward_hook(encoder)
    write = model.prepare_answer(Prompt(**configured["validation"]["prompts"][0]))
    placeholder = model.model.config.image_token_id

    def answers(agree):
        cpu = torch.device("cpu")
        return {write(Decoding(device=cpu, agree=agree, pipeline=each)) for each in (None, model)}

    with torch.no_grad():
        assert len(answers(lambda token: token)) == 1 and encoder.call_count == 2
        assert answers(lambda token: placeholder) == {Answer("<soft>", "an image's placeholder")}


@pytest.mark.slow
def test_prompts_change_no_bit_and_a_signal_leaves_them_due(hub, pairs, tmp_path, monkeypatch):
    def run(name, prompts):
        keys = ["model.dropout=0.2", "model.lora.rank=2", "validation.every_steps=1", "data.val=null"]
        configured = config(tmp_path / name, hub["gpt2"], pairs[0], *keys, "validation.sanity_batches=0")
        runner.run(asking(prompts, configured))

    run("silent", [])
    run("asked", PROMPTS)
    assert_same_bits(tmp_path / "asked", tmp_path / "silent")
    beats = MagicMock(side_effect=lambda: beats.call_count == 3 and signal.raise_signal(signal.SIGUSR1))
    with monkeypatch.context() as patch, pytest.raises(runner.RunError, match="Saved at step 1"):
        patch.setattr("runner.jobs.generation.beat", beats)
        run("stopped", ["another prompt"])
    assert beats.call_count == 3 and not logged(tmp_path / "stopped")
    run("stopped", PROMPTS)
    assert_same_bits(tmp_path / "stopped", tmp_path / "silent")
    assert logged(tmp_path / "stopped") == logged(tmp_path / "asked") and len(logged(tmp_path / "asked")) == 6


def test_the_command_rounds_as_the_training_did(pairs, tmp_path, generate):
    source, seen = write_model(tmp_path / "source", "llama", torch.bfloat16), []
    configured = config(tmp_path / "run", source, pairs[0], "model.lora.rank=2", "training.precision=bf16")

    def record(module, inputs, output):
        if getattr(output, "logits", None) is not None:
            seen.append(output.logits)

    with torch.nn.modules.module.register_module_forward_hook(record):
        runner.run(asking(["the cat"], configured | {"checkpoint": {"verify_model": False}}))
        in_training = seen[-1]
        assert generate(tmp_path / "run", "prompt=the cat")[0] == logged(tmp_path / "run")[3, "prompts/0"]
    assert seen[-1] is not in_training and torch.equal(seen[-1], in_training)


@pytest.mark.gpu
def test_a_device_gives_the_answers_of_the_cpu(vision_hub, tmp_path, generate):
    configured, keys = with_images(vision_hub["idefics3"], tmp_path, "run", ON_DEVICE)
    runner.run(configured)
    for device in ([ON_DEVICE], ["training.device=cpu"]):
        assert generate(tmp_path / "run", *keys, device=device)[0] == logged(tmp_path / "run")[1, "prompts/0"]


def with_tasks(configured):
    tasks = {"a": {"probability": 1}, "b": {"probability": 1}}
    return configured | {"tasks": tasks, "shared": ["model.model.layers.0"]}


def with_mix(configured):
    sources = dict.fromkeys("ab", configured["data"])
    return configured | {"data": {"_target_": "runner.data.Mix", "sources": sources}}


@pytest.mark.slow
def test_every_layout_gives_the_commands_answers_and_keeps_its_bits(
    hub, vision_hub, pairs, tmp_path, generate
):
    def llama(name, *keys):
        return config(tmp_path / name, hub["llama"], pairs[0], "training.blocks=[layers.*]", *keys)

    stage_3 = ["training.zero_stage=3", "training.activation_checkpointing=true", "model.dropout=0.1"]
    configs = {
        "zero1": with_mix(llama("zero1", "training.zero_stage=1")),
        "zero2": with_tasks(llama("zero2", "training.zero_stage=2")),
        "zero3": llama("zero3", *stage_3),
        "tensor": llama("tensor", "training.tensor_parallel=2"),
        "pipeline": llama("pipeline", "training.pipeline_parallel=2"),
    }
    seeing = {
        name: with_images(
            vision_hub["idefics3"], tmp_path, name, "training.blocks=[layers.*]", f"training.{name}"
        )
        for name in ("zero_stage=3", "pipeline_parallel=2")
    }
    others = [
        llama("silent", *stage_3),
        echoing(tmp_path / "echo", ["rank"]),
        *(c for c, _ in seeing.values()),
    ]
    train_all([*others, *(asking(PROMPTS, each) for each in configs.values())], 2)
    for name, (_, keys) in seeing.items():
        assert generate(tmp_path / name, *keys)[0] == logged(tmp_path / name)[1, "prompts/0"]
    assert_same_bits(tmp_path / "zero3", tmp_path / "silent")
    assert set(logged(tmp_path / "echo").values()) == {"rank"}
    for name in configs:
        for task in ("a", "b") if name == "zero2" else ("",):
            answer, _ = generate(tmp_path / name, "prompt=the cat", *([f"branch={task}"] if task else []))
            assert answer and answer == logged(tmp_path / name)[3, f"{task}/prompts/0".lstrip("/")], name
    assert "choose one of the saved tasks" in generate(tmp_path / "zero2", "prompt=a", status=2)[1]


def echoing(run, prompts, **keys):
    model = "tests.support.echo.Echo"
    configured = compared.config(run, training__steps=1, validation__prompts=prompts, **keys)
    return configured | {"model": configured["model"] | {"_target_": model}}


def test_a_prompt_arrives_as_it_was_typed(tmp_path, generate, monkeypatch):
    monkeypatch.chdir(tmp_path)
    runner.run(echoing(tmp_path / "run", []))
    odd = ["a, b: [c] {d} 'e' \"f\" ${x} g=h \\", "two\nlines ", " 猫 é\x1b", "x" * 300, "--help", "~"]
    for text in ["42", "null", "???", "", *odd]:
        assert generate(f"prompt={text}", "run", f"system={text}")[0] == 2 * text
    for name in ("a.png", "b.png", "ü, (1).png"):
        Path(name).touch()
    assert generate("run", "prompt=?", "image=ü, (1).png")[0] == "ü, (1).png?"
    assert generate("run", "prompt=?", "image=[b.png,a.png]")[0] == "b.pnga.png?"
    mistakes = {
        "prompt=???: a value is required": [],
        "image=c.png: no such file": ["prompt=a", "image=c.png"],
        "image is given twice": ["prompt=a", "image=a.png", "image=b.png"],
        "is not UTF-8": ["prompt=caf\udce9"],
        "Did you mean 'max_new_tokens'": ["prompt=a", "max_tokens=3"],
        "model.bias=False: generate has no such key": ["prompt=a", "model.bias=false"],
    }
    for message, keys in mistakes.items():
        assert message in generate("run", *keys, status=2)[1]


def test_an_answer_stays_text_wherever_it_is_shown(tmp_path, capsys, monkeypatch):
    monkeypatch.setitem(sys.modules, "wandb", wandb := MagicMock(run=None))
    text = "# *a* <b>é</b> &amp;\n```\n![x](y)\n````\n| \x1b[2J\r\x9b"
    runner.run(
        echoing(run := tmp_path / "run", [text], logging__tensorboard=True, logging__wandb_project="p")
    )
    console = capsys.readouterr().out
    assert logged(run) == {(1, "prompts/0"): text} and f"{text!r} -> {text!r}\n" in console
    assert "\x1b" not in console + (run / "run.log").read_text("utf-8")
    (event,) = EventAccumulator(str(run / "tensorboard")).Reload().Tensors("val/prompts/0/text_summary")
    shown = text.replace("\x1b[2J\r\x9b", r"\x1b[2J\r\x9b")
    for page in (markdown_to_safe_html(event.tensor_proto.string_val[0]), wandb.Html.call_args.args[0]):
        assert set(re.findall(r"<(\w+)", page)) <= {"pre", "code"}
        assert html.unescape(re.sub("<.*?>", "", page)).strip() == f"Prompt:\n{shown}\n\nAnswer:\n{shown}"


def test_other_models_and_missing_images_are_refused_before_any_work(hub, pairs, tmp_path, generate):
    darcy = compose(tmp_path / "darcy", "experiment=darcy", *TINY_DARCY, "training.steps=0")
    with pytest.raises(runner.InputError, match=r"validation\.prompts needs a model that writes text"):
        runner.run(asking(["a"], darcy))
    assert not (tmp_path / "darcy/stats.h5").exists()
    runner.run(darcy)
    assert summary(tmp_path / "darcy")["status"] == "finished"
    assert "generate needs a model that writes text" in generate(tmp_path / "darcy", "prompt=a", status=2)[1]
    mistakes = {
        r"validation\.prompts\.1\.image=.*none\.png: no such file": {"prompt": "a", "image": ["none.png"]},
        r"validation\.prompts\.1\.images=.*unknown key": {"prompt": "a", "images": "a.png"},
        r"validation\.prompts\.1: The prompt has 40 tokens": "a" * 40,
    }
    for message, entry in mistakes.items():
        with pytest.raises(runner.InputError, match=message):
            runner.run(asking(["a", entry], config(tmp_path / "run", hub["gpt2"], pairs[0])))
