# Your own text, for a language model. See docs/language.md.
defaults:
  - /options/runner.domains.language.Texts@_here_  # Defaults of all keys (docs/config.md).
  - _self_

_target_: runner.domains.language.Texts

# Common keys, at their defaults:
train: ???  # Required: .txt or .jsonl files.
val: null  # Validation files.
max_length: 512  # Maximum number of tokens in a sample.
packing: true  # Packs short samples into one sequence instead of padding. They cannot attend to each other.

# Keys that this preset changes:
tokenizer: "${oc.select:model.name,'???'}"  # The model's own tokenizer, if model.name is set.
tokenizer_revision: ${oc.select:model.revision,null}  # The model's own commit, if that is pinned.
