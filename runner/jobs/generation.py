"""Lets a model answer prompts: in the job `generate`, and for `validation.prompts` during training."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import asdict
from functools import partial
from itertools import count
from pathlib import Path
from typing import Any

from runner.base.errors import InputError
from runner.base.heartbeat import beat
from runner.base.signals import stopped_by
from runner.config.options import OptionError
from runner.config.prompt import Prompt
from runner.config.recipes import locate
from runner.contracts import Answer, Decoding, Generative, Recipe
from runner.engine.run import Answers
from runner.jobs import models
from runner.jobs.context import Context
from runner.jobs.probing import probing, restoring_state
from runner.parallel.model import ShardedModel
from runner.store.model_file import read_model

_TRIAL_TOKENS = 2
"""A trial covers the pass over the prompt, and one pass that uses the cache."""


def generate(
    context: Context, source: str, weights: str, branch: str | None, prompt: Mapping[str, Any]
) -> dict[str, Any]:
    """Returns the fields of a saved model's `Answer` to a prompt. It opens no data."""
    saved = read_model(Path(source), weights)
    recipe = saved.branch(branch, "branch").recipe
    if not _may_generate(recipe):
        raise _writes_no_text("generate", recipe, "Use predict.")
    # Unlike `saved.build`, this keeps half-precision weights as training did, and so rounds as it did.
    module, deferred = models.build_module(context, {}, saved.recipe, None)
    if not isinstance(network := models.branch_of(module, branch or ""), Generative):
        raise _writes_no_text("generate", recipe, "Use predict.")
    write = network.prepare_answer(Prompt(**prompt))
    model = models.shard_module(context, module, deferred, saved.weights)
    if (answer := _answer(context, model, branch or "", write)) is None:
        raise stopped_by(context.signals.received, "The answer was not finished.")
    return asdict(answer)


def refuse_unfit_prompts(context: Context) -> None:
    """Checks `validation.prompts` as far as that needs neither the data nor a built model."""
    settings = context.settings
    if not settings.validation.prompts:
        return
    with context.world.no_timeout.failing_together():
        if not any(_may_generate(task.model) for task in settings.each_task().values()):
            raise _writes_no_text("validation.prompts", settings.model, "Leave the key out.")
        for index, prompt in enumerate(settings.validation.each_prompt()):
            with _naming_entry(index):
                prompt.refuse_missing_images()


def prepare_prompts(context: Context, model: ShardedModel) -> Callable[[], Answers | None]:
    """Reads `validation.prompts`, tries them out, and returns the function that answers them all.

    With several tasks, each one whose model writes text answers every prompt. The function returns None if a
    stop signal interrupts it. All ranks must call both.
    """
    settings = context.settings
    if not (prompts := settings.validation.each_prompt()):
        return dict
    prepared = {}
    with context.world.no_timeout.failing_together():
        for branch in settings.each_task():
            if isinstance(network := models.branch_of(model.module, branch), Generative):
                for index, prompt in enumerate(prompts):
                    with _naming_entry(index):
                        write = partial(_answer, context, model, branch, network.prepare_answer(prompt))
                    prepared[f"{branch}/prompts/{index}".lstrip("/")] = prompt, write
        if not prepared:
            raise _writes_no_text("validation.prompts", settings.model, "Leave the key out.")
    for _, write in prepared.values() if settings.validation.sanity_batches else ():
        write(_TRIAL_TOKENS)

    def answer_all() -> Answers | None:
        answers = {}
        for name, (prompt, write) in prepared.items():
            if (answer := write()) is None:
                return None
            answers[name] = prompt, answer
        return answers

    return answer_all


def _answer(
    context: Context,
    model: ShardedModel,
    branch: str,
    write: Callable[[Decoding], Answer],
    max_tokens: int | None = None,
) -> Answer | None:
    """Runs `write` without a trace in the model. Returns None if a stop signal or `max_tokens` ends it."""
    world, training = context.world, context.settings.training
    numbers, is_ended = count(1), False

    def agree(token: int) -> int | None:
        nonlocal is_ended
        beat()
        chosen, signal_number = world.host.max([token if world.is_main else -1, context.signals.received])
        is_ended = bool(signal_number) or next(numbers) == max_tokens
        return None if is_ended else int(chosen)

    pipeline = model if training.pipeline_parallel > 1 else None
    decoding = Decoding(device=world.device, agree=agree, pipeline=pipeline)
    with probing(model, training), restoring_state(model.module):
        if pipeline:
            answer = write(decoding)
        else:
            # Autocast, and the weights that FSDP2 keeps outside the blocks, exist only within a call of the
            # whole model. So the answer is written in place of `forward`, which `restoring_state` puts back.
            model.module.forward = lambda _: write(decoding)
            answer = model(branch)
    return None if is_ended else answer


def _may_generate(recipe: Recipe) -> bool:
    """Tells whether a recipe's model may write text. A function must be called to find out."""
    target = locate(recipe["_target_"])
    return not isinstance(target, type) or issubclass(target, Generative)


def _writes_no_text(user: str, recipe: Recipe, cure: str) -> InputError:
    return InputError(
        f"{user} needs a model that writes text, such as model=causal_lm, but {recipe['_target_']} has no "
        f"method prepare_answer. {cure}"
    )


@contextmanager
def _naming_entry(index: int) -> Iterator[None]:
    """Adds the key of an entry of `validation.prompts` to an error about that prompt."""
    key = f"validation.prompts.{index}"
    try:
        yield
    except OptionError as error:
        raise error.within(key) from None
    except InputError as error:
        raise InputError(f"{key}: {error}") from error
