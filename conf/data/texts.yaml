# Your own text or conversations, with or without images. See docs/language.md.
defaults:
  - /options/runner.domains.language.Texts@_here_  # Defaults of all keys (docs/config.md).
  - _self_

_target_: runner.domains.language.Texts

# Common keys, at their defaults:
train: ???  # Required: .txt or .jsonl files.
val: null  # Validation files.
max_length: null  # Maximum number of tokens in a sample. null keeps conversations whole, and cuts others at 512.
chat_template: null  # A Jinja file that replaces the tokenizer's chat template.

# Keys that this preset changes:
tokenizer: "${oc.select:model.name,'???'}"  # The model's own tokenizer, if model.name is set.
tokenizer_revision: ${oc.select:model.revision,null}  # The model's own commit, if that is pinned.
