defaults:
  - /options/runner.domains.language.CausalLM@_here_
