"""Fine-tuning of Hugging Face's causal language models on text."""

from runner.base.exports import lazy_exports

__getattr__, __all__ = lazy_exports(__name__, {"CausalLM": "model", "Texts": "texts"})
