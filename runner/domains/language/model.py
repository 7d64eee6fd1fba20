"""Wraps a causal language model of transformers, with its parallel plans and optional LoRA adapters."""

from contextlib import nullcontext
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from runner.base.errors import import_extra
from runner.contracts import InputError, load_lazily
from runner.domains.language import adapters, experts, exports, published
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
            raise InputError("CausalLM gets its config and weights from the task of data=texts. Use that.")
        self.model = (
            _built_with_zeros(parsed) if parsed.pretrained else _built(parsed, torch.get_default_dtype())
        )
        experts.choose_kernel(self.model)
        if parsed.lora.rank:
            adapters.add_adapters(self.model, parsed.lora)
        paths = {module: path for path, module in self.named_modules()}
        kinds = {kind for module in paths for kind in getattr(module, "_no_split_modules", None) or ()}
        self.repeated_blocks = tuple(path for module, path in paths.items() if type(module).__name__ in kinds)
        self.routers = experts.Routers(self, parsed.balance_loss)
        ends = paths[self.model.get_input_embeddings()], paths[self.model.get_output_embeddings()]
        self.pipeline_plan = (ends[0], *self.repeated_blocks, ends[1])
        plan = self.model.config.base_model_tp_plan or {}
        if set(plan.values()) <= _STYLES.keys() and not parsed.lora.rank:
            self.tensor_plan = {f"{paths[self.model.base_model]}.{k}": _STYLES[v] for k, v in plan.items()}

    def forward(
        self,
        input_ids: Tensor,
        position_ids: Tensor | None = None,
        places: Tensor | None = None,
        is_token: Tensor | None = None,
    ) -> Any:
        """Returns logits (rows, length, vocabulary), or (places, vocabulary) at `places` of the flat rows.

        A new sample, which does not see the earlier ones, begins wherever `position_ids` returns to 0.
        A mixture of experts takes `is_token`, which is false for padding, and then adds `Routers.sums`.
        """

        def choose(head: nn.Module, inputs: tuple[Tensor]) -> Tensor:
            return inputs[0].flatten(0, 1).index_select(0, places)[None]  # type: ignore[arg-type]

        head = self.model.get_output_embeddings()
        positions = {} if position_ids is None else {"position_ids": position_ids}
        # transformers' own balance loss would be that of this micro-batch, with its padding.
        quiet = {"output_router_logits": False} if self.routers else {}
        choosing = nullcontext() if places is None else head.register_forward_pre_hook(choose)
        with choosing, nullcontext([]) if is_token is None else self.routers.watching() as routes:
            logits = self.model(input_ids=input_ids, use_cache=False, **positions, **quiet).logits
        logits = logits if places is None else logits.squeeze(0)
        return logits if is_token is None else (logits, self.routers.sums(routes, is_token))

    def load_published(self) -> None:
        """Loads the pretrained weights of `options.name`, lazily. Adapters keep their initial values."""
        options = self.options
        weights = published.weights_of(options.name, options.revision, published.config_from(options.config))
        for name, tensor in adapters.base_tensors(self.model).items():
            load_lazily(tensor, weights[name])

    def save_pretrained(self, folder: str | Path) -> None:
        """Writes a folder that transformers opens, with the tokenizer and with the adapters merged."""
        exports.write_merged(self.model, self.options, Path(folder))
        self.save_tokenizer(folder)

    def save_tokenizer(self, folder: str | Path) -> None:
        """Writes the files of the tokenizer into a folder."""
        name = self.options.tokenizer or self.options.name
        published.tokenizer_of(name, self.options.tokenizer_revision).save_pretrained(folder)


def _built(options: CausalLMOptions, dtype: torch.dtype) -> Any:
    config = published.config_from(options.config)
    if options.dropout is not None:
        for key, value in vars(config).items():
            if "drop" in key and type(value) in (int, float):
                setattr(config, key, options.dropout)
    return transformers.AutoModelForCausalLM.from_config(config, dtype=dtype, trust_remote_code=False)


def _built_with_zeros(options: CausalLMOptions) -> Any:
    """Builds a model whose weights will be loaded, without drawing any.

    Under adapters, half precision stays.
    """
    stored = {"bfloat16": torch.bfloat16, "float16": torch.float16}.get(options.config.get("dtype", ""))
    with import_extra("transformers.initialization", "language").no_init_weights():
        model = _built(options, stored if stored and options.lora.rank else torch.get_default_dtype())
    model.tie_weights()
    with torch.no_grad():
        for parameter in model.parameters():
            parameter.zero_()
    return model
