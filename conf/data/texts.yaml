defaults:
  - /options/runner.domains.language.Texts@_here_
  - _self_

tokenizer: "${oc.select:model.name,'???'}"
