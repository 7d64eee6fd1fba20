# The hooks use the tools of the active environment, which `pip install -e '.[dev]'` provides.
repos:
  - repo: local
    hooks:
      - id: ruff-check
        name: Lint
        entry: ruff check --force-exclude
        language: system
        types: [python]
      - id: ruff-format
        name: Format
        entry: ruff format --force-exclude
        language: system
        types_or: [python, markdown]
      - id: mypy
        name: Types
        entry: mypy
        language: system
        files: ^runner/.*\.py$
        pass_filenames: false
      - id: reference
        name: Generated pages of the manual
        entry: python docs/write_reference.py
        language: system
        files: ^(runner/.*\.py|docs/(write_reference\.py|api\.md|commands\.md|config\.md))$
        pass_filenames: false
