# A causal language model from Hugging Face's transformers. It needs the `language` extra.
# See docs/language.md.
defaults:
  - /options/runner.domains.language.CausalLM@_here_  # Defaults of all keys (docs/config.md).
  - _self_

_target_: runner.domains.language.CausalLM

# Common keys, at their defaults:
name: ???  # Required: the name of a model on the Hugging Face hub, or a folder.
pretrained: true  # false takes only the architecture, and trains from random weights.
lora:
  rank: null  # Rank of the LoRA adapters. null trains all weights.
