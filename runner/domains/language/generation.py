"""Writes a model's greedy answer to a prompt, with transformers' `generate` where the layout allows."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from itertools import count
from typing import Any

import torch
from torch import Tensor, nn

from runner.contracts import Answer, Decoding, Forward, InputError, OptionError, Prompt
from runner.domains.language import published
from runner.domains.language.chat import Chat
from runner.domains.language.options import CausalLMOptions
from runner.domains.language.published import transformers

Step = Callable[[Tensor], int | None]
"""Takes the logits (vocabulary,) of the next token, and returns that token, or None if the answer is over."""


class TokenisedPrompt:
    """A tokenised prompt for one model of transformers, which can answer it again whenever it has trained."""

    def __init__(self, model: Any, options: CausalLMOptions, chat: Chat, prompt: Prompt) -> None:
        self._model, self._tokenizer = model, chat.tokenizer
        self._is_chat = options.conversational if prompt.chat is None else prompt.chat
        try:
            chat.refuse_placeholders(f"{prompt.system or ''} {prompt.prompt}")
        except InputError as error:
            raise OptionError("prompt", prompt.prompt, str(error)) from error
        self._inputs = _conversation(model, chat, prompt) if self._is_chat else _plain(chat, prompt)
        self._placeholder = getattr(model.config, "image_token_id", None) if prompt.images else None
        self._ends = _end_tokens(model, options, chat)
        self._limit, self._cut_by = prompt.max_new_tokens, f"max_new_tokens={prompt.max_new_tokens}"
        length = self._inputs["input_ids"].shape[1]
        positions = published.num_positions(model.config)
        if 0 < positions <= length:
            raise InputError(
                f"The prompt has {length} tokens, which leaves none of the model's {positions} positions for "
                "an answer. Shorten it."
            )
        if 0 < positions < length + self._limit:
            self._limit, self._cut_by = positions - length, f"the model's {positions} positions"

    def answer(self, decoding: Decoding) -> Answer:
        """Takes the most likely token at each step, up to an end token or the limit."""
        tokens: list[int] = []
        cut_by = None

        def step(logits: Tensor) -> int | None:
            nonlocal cut_by
            token = decoding.agree(int(logits.argmax()))
            if token is None or token in self._ends:
                return None
            tokens.append(token)
            if token == self._placeholder:  # Without a cache, the model would look for one more image.
                cut_by = "an image's placeholder"
            elif len(tokens) == self._limit:
                cut_by = self._cut_by
            return None if cut_by else token

        inputs = {name: tensor.to(decoding.device) for name, tensor in self._inputs.items()}
        if decoding.pipeline:
            with _encoding_images_once(self._model):
                _decode_without_cache(decoding.pipeline, inputs, step)
        else:
            _decode_with_cache(self._model, inputs, step, self._limit)
        return Answer(self._text_of(tokens), cut_by)

    def _text_of(self, tokens: list[int]) -> str:
        def decode(ids: list[int]) -> str:
            return self._tokenizer.decode(ids, clean_up_tokenization_spaces=False)

        if self._is_chat:  # Some templates put a space between the role and its text.
            return decode(tokens).removeprefix(" ")
        # Decoded alone, a continuation may lose the space that parts it from the prompt.
        ids = self._inputs["input_ids"][0].tolist()
        before, whole = decode(ids), decode(ids + tokens)
        return whole.removeprefix(before) if whole.startswith(before) else decode(tokens)


def _conversation(model: Any, chat: Chat, prompt: Prompt) -> dict[str, Tensor]:
    """Returns the model's inputs for the prompt as a user's turn."""
    if prompt.images and chat.takes_images and not published.reads_images(model.config):
        problem = "the model has no image encoder. Train it with model.vision=true."
        raise OptionError("image", prompt.image, problem)
    images = [{"type": "image", "path": str(path)} for path in prompt.images]
    content = [*images, {"type": "text", "text": prompt.prompt}] if images else prompt.prompt
    system = [] if prompt.system is None else [{"role": "system", "content": prompt.system}]
    try:
        inputs = chat.prompt([*system, {"role": "user", "content": content}])
    except InputError as error:
        raise InputError(f"The prompt cannot be read: {error}") from error
    return {
        name: x.to(torch.get_default_dtype()) if x.is_floating_point() else x for name, x in inputs.items()
    }


def _plain(chat: Chat, prompt: Prompt) -> dict[str, Tensor]:
    """Returns the model's inputs for the prompt as a text to continue."""
    for key, value in (("image", prompt.image or None), ("system", prompt.system)):
        if value is not None:
            raise OptionError(
                key, value, "only a conversation can have this, not plain text. Give chat=true."
            )
    if not (ids := chat.plain(prompt.prompt)):
        raise OptionError("prompt", repr(prompt.prompt), "gives no token to continue from. Give some text.")
    return {"input_ids": torch.tensor([ids])}


def _end_tokens(model: Any, options: CausalLMOptions, chat: Chat) -> set[int]:
    """Returns the ids that end an answer: the tokenizer's, the chat template's and the published ones."""
    configs = model.generation_config, published.generation_config_of(options.name, options.revision)
    lists = (each.eos_token_id for each in configs if each is not None and each.eos_token_id is not None)
    ends = {token for each in lists for token in torch.tensor(each).flatten().tolist()}
    if options.tokenizer not in (None, options.name):  # Those ids may be ordinary words of this tokenizer.
        ends &= chat.tokenizer.added_tokens_decoder.keys()
    return ends | {chat.tokenizer.eos_token_id, *chat.stop_tokens}


def _decode_with_cache(model: Any, inputs: dict[str, Tensor], step: Step, limit: int) -> None:
    """Lets transformers run the model and keep its key-value cache, while `step` chooses the tokens."""
    is_over = False

    def choose(ids: Tensor, logits: Tensor) -> Tensor:
        nonlocal is_over
        # On an accelerator, transformers may make one more pass before it sees that it should stop.
        token = None if is_over else step(logits[0])
        is_over = token is None
        forced = torch.zeros_like(logits)
        forced[0, token or 0] = 1
        return forced

    def should_stop(ids: Tensor, logits: object, **_: Any) -> Tensor:
        return ids.new_full((1,), is_over, dtype=torch.bool)

    # transformers would fill every setting that is left out here, such as a penalty, from the model's own.
    own, model.generation_config = model.generation_config, transformers.GenerationConfig()
    try:
        model.generate(
            **{"attention_mask": torch.ones_like(inputs["input_ids"])} | inputs,
            max_new_tokens=limit,
            use_cache=True,
            synced_gpus=False,
            logits_processor=[choose],
            stopping_criteria=[should_stop],
        )
    finally:
        model.generation_config = own


def _decode_without_cache(forward: Forward, inputs: dict[str, Tensor], step: Step) -> None:
    """Runs the whole text for each new token, since a stage's cache would lack the other stages' layers."""
    ids = inputs["input_ids"]
    # Some processors mark each token as text, by a 0, or as part of an image.
    per_token = [name for name, tensor in inputs.items() if tensor.shape == ids.shape]
    for place in count(ids.shape[1] - 1):
        if (token := step(forward(**inputs, places=ids.new_tensor([place]))[0].float())) is None:
            return
        inputs = inputs | {name: nn.functional.pad(inputs[name], (0, 1)) for name in per_token}
        inputs["input_ids"][0, -1] = token


@contextmanager
def _encoding_images_once(model: Any) -> Iterator[None]:
    """Makes a model reuse the features of the first images that it encodes."""
    base = model.base_model
    features: list[Any] = []
    encode = getattr(base, "get_image_features", None)

    def remembered(*arguments: Any, **keywords: Any) -> Any:
        if not features:
            features.append(encode(*arguments, **keywords))  # type: ignore[misc]
        return features[0]

    base.get_image_features = remembered
    try:
        yield
    finally:
        del base.get_image_features
