"""Wraps a language or vision-language model of transformers, with its parallel plans and LoRA adapters."""

import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from runner.base.errors import import_extra
from runner.contracts import Answer, Decoding, Exchange, InputError, OptionError, Prompt, load_lazily
from runner.domains.language import adapters, experts, exports, long_rope, published, slicing
from runner.domains.language.batches import TokenSlice
from runner.domains.language.chat import Chat
from runner.domains.language.generation import TokenisedPrompt
from runner.domains.language.options import EXPORT_FORMATS, CausalLMOptions
from runner.domains.language.published import transformers

_STYLES = {"colwise": "column", "rowwise": "row"}


class CausalLM(nn.Module):
    """A causal language model. Its attribute `model` is transformers' own, so `model.generate` works."""

    export_formats = EXPORT_FORMATS

    def __init__(self, **options: Any) -> None:
        super().__init__()
        self.options = parsed = CausalLMOptions.parse(options)
        if "model_type" not in parsed.config:
            raise InputError("model=causal_lm needs data=texts, whose task supplies its config and weights.")
        self.model = (
            _build_with_zeros(parsed) if parsed.pretrained else _build(parsed, torch.get_default_dtype())
        )
        experts.choose_kernel(self.model)
        frozen = self._encoder_path() if parsed.freeze_encoder else None
        if parsed.freeze_encoder and not frozen:
            raise OptionError(
                "model.freeze_encoder", "true", "this model has no image encoder. Set it to false."
            )
        if parsed.lora.rank:
            adapters.add_adapters(self.model, parsed.lora, frozen)
        elif frozen:
            self.model.get_submodule(frozen).requires_grad_(False)
        self._declare_plans()
        self.routers = experts.Routers(self, parsed.balance_loss)
        self.long_ropes = long_rope.paths_in(self)

    def _encoder_path(self) -> str | None:
        """Returns the name of the image encoder within transformers' model, or None if it has none."""
        encoder = self.model.get_encoder(modality="image")
        if encoder in (self.model, self.model.base_model):
            return None
        return next(path for path, module in self.model.named_modules() if module is encoder)

    def _declare_plans(self) -> None:
        """Sets the attributes from which the engine learns how to shard the model."""
        paths = {module: path for path, module in self.named_modules()}
        kinds = {kind for module in paths for kind in getattr(module, "_no_split_modules", None) or ()}
        decoder = self.model.get_decoder() if published.reads_images(self.model.config) else self.model
        for_all = set(decoder.modules())
        blocks = [module for module in paths if type(module).__name__ in kinds]
        self.repeated_blocks = tuple(paths[block] for block in blocks if block in for_all)
        self.conditional_blocks = tuple(paths[block] for block in blocks if block not in for_all)
        embeddings = self.model.get_input_embeddings()
        if decoder is not self.model:
            embeddings.register_forward_hook(_needing_a_gradient)
        ends = paths[embeddings], paths[self.model.get_output_embeddings()]
        encoder = self._encoder_path() if self.options.vision else None
        self.encoder_plan = (f"model.{encoder}",) if encoder else ()
        self.pipeline_plan = (ends[0], *self.encoder_plan, *self.repeated_blocks, ends[1])
        self.expert_plan = experts.plan_of(self, self.repeated_blocks)
        plan = decoder.config.base_model_tp_plan or {}
        if set(plan.values()) <= _STYLES.keys() and not self.options.lora.rank:
            self.tensor_plan = {f"{paths[decoder.base_model]}.{k}": _STYLES[v] for k, v in plan.items()}

    def use_exchange(self, exchange: Exchange) -> None:
        """Prepares the model for context parallelism. See `Sliceable`."""
        slicing.prepare(self.model, self.options.config, self.options.vision)
        self._exchange = exchange

    def forward(
        self,
        input_ids: Tensor,
        position_ids: Tensor | None = None,
        places: Tensor | None = None,
        is_token: Tensor | None = None,
        own: TokenSlice | None = None,
        lengths: Tensor | None = None,
        **images: Tensor,
    ) -> Any:
        """Returns logits (rows, length, vocabulary), or (places, vocabulary) at `places` of the flat rows.

        A new sample, which does not see the earlier ones, begins wherever `position_ids` returns to 0.
        `images` are the further tensors of a vision-language model's processor, such as `pixel_values`.
        With `is_token`, which is false for padding, a mixture of experts also returns `Routers.sums`.
        `lengths` has the length of each token's sample, by which LongRoPE chooses its frequencies.
        With `own`, the logits, `places`, `is_token` and `lengths` refer to one row of the slice's tokens.
        """

        def choose(head: nn.Module, inputs: tuple[Tensor]) -> Tensor:
            return inputs[0].flatten(0, 1).index_select(0, places)[None]  # type: ignore[arg-type]

        head = self.model.get_output_embeddings()
        positions = {} if position_ids is None else {"position_ids": position_ids}
        choosing = nullcontext() if places is None else head.register_forward_pre_hook(choose)
        watching: Any = nullcontext() if is_token is None else self.routers.watching()
        sliced: Any = slicing.sliced(self.model, own, self._exchange, input_ids) if own else nullcontext({})
        rotating = nullcontext() if lengths is None else long_rope.by_sample(self, lengths)
        explaining = _explaining_processor_errors(self.options.processor if images else {})
        with choosing, rotating, watching as routes, sliced as more, explaining:
            logits = self.model(input_ids=input_ids, use_cache=False, **positions, **images | more).logits
        logits = logits if places is None else logits.squeeze(0)
        return logits if is_token is None else (logits, self.routers.sums(routes, is_token))

    def chat(self) -> Chat:
        """Returns the tokenizer or processor and the chat template that the model was trained with."""
        options = self.options
        name, revision = options.tokenizer or options.name, options.tokenizer_revision
        return Chat(published.processor_of(name, revision, options.processor), options.chat_template)

    def prepare_answer(self, prompt: Prompt) -> Callable[[Decoding], Answer]:
        """Returns the function that writes the greedy answer to a prompt. See `Generative`."""
        return TokenisedPrompt(self.model, self.options, self.chat(), prompt).answer

    def load_published(self) -> None:
        """Loads the pretrained weights of `options.name`, lazily. Adapters keep their initial values."""
        options = self.options
        config = published.config_from(options.config)
        weights = published.weights_of(options.name, options.revision, config, options.vision)
        for name, tensor in adapters.base_tensors(self.model).items():
            load_lazily(tensor, weights[name])

    def save_pretrained(self, folder: str | Path) -> None:
        """Writes a folder that transformers opens, with the tokenizer and with the adapters merged."""
        exports.write_merged(self.model, self.options, Path(folder))
        self.chat().processor.save_pretrained(folder)


@contextmanager
def _explaining_processor_errors(settings: dict[str, Any]) -> Iterator[None]:
    """Turns a shape error of the model into one that names `data.processor`, if the user has set that."""
    try:
        yield
    except (ValueError, RuntimeError) as error:
        if not (settings and re.search("match|shape|divisible|number of elements", str(error))):
            raise
        problem = f"the model cannot read the images that these settings give ({error}). "
        problem += "The tokens of an image, such as image_seq_len, must fit its size: see docs/language.md."
        raise OptionError("data.processor", settings, problem) from error


def _needing_a_gradient(embeddings: nn.Module, inputs: object, output: Tensor) -> Tensor:
    """Makes frozen embeddings pass a gradient, as images do. Sharded ranks must agree on that."""
    if output.requires_grad or not torch.is_grad_enabled():
        return output
    return output.detach().requires_grad_().clone()  # The model may write the images into it in place.


def _build(options: CausalLMOptions, dtype: torch.dtype) -> Any:
    config = published.config_from(options.config)
    if options.dropout is not None:
        _set_dropout(config, options.dropout)
    return published.model_from(config, dtype, options.vision)


def _set_dropout(config: Any, rate: float) -> None:
    """Replaces the dropout rates of a config, and of those inside it, such as an image encoder's."""
    for key, value in vars(config).items():
        if "drop" in key and type(value) in (int, float):
            setattr(config, key, rate)
        elif isinstance(value, transformers.PreTrainedConfig):
            _set_dropout(value, rate)


def _build_with_zeros(options: CausalLMOptions) -> Any:
    """Builds a model whose weights will be loaded, without drawing any.

    With LoRA, a model that was published in half precision keeps that precision.
    """
    stored = {"bfloat16": torch.bfloat16, "float16": torch.float16}.get(options.config.get("dtype", ""))
    with import_extra("transformers.initialization", "language").no_init_weights():
        model = _build(options, stored if stored and options.lora.rank else torch.get_default_dtype())
    model.tie_weights()
    with torch.no_grad():
        for parameter in model.parameters():
            parameter.zero_()
    return model
