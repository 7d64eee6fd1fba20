site_name: runner
site_description: One training engine for scientific machine learning, configured with Hydra
# Pages are files such as tutorial.html, so the built site also opens without a server. Search needs one.
use_directory_urls: false
exclude_docs: |
  write_reference.py
  __pycache__/
  outputs/
  runs/

theme:
  name: material
  font: false  # The default fetches fonts from Google.
  features: [content.code.copy, navigation.footer, navigation.sections]
  palette:
    - {media: "(prefers-color-scheme: light)", scheme: default}
    - {media: "(prefers-color-scheme: dark)", scheme: slate}

extra_css: [wide.css]

markdown_extensions:
  - pymdownx.highlight
  - pymdownx.superfences
  - toc: {permalink: true}

validation:
  omitted_files: warn
  unrecognized_links: warn
  anchors: warn

nav:
  - Getting started:
      - Overview and install: index.md
      - tutorial.md
  - How-to guides:
      - own-model.md
      - Inspect your data: inspect.md
      - checks.md
      - runs.md
      - sweeps.md
      - compare.md
      - fork.md
      - optimizers.md
      - fine-tuning.md
      - python.md
      - new-domain.md
  - GPUs and clusters:
      - gpu.md
      - scale.md
      - model-parallelism.md
      - plans.md
  - PDE surrogates:
      - pde.md
      - meshes.md
  - Interatomic potentials:
      - atomistic.md
      - dynamics.md
      - training-range.md
      - lammps.md
      - published-potentials.md
      - deepmd.md
  - Weather:
      - weather.md
      - weather-files.md
      - ensembles.md
  - Language and images:
      - language.md
  - Reference:
      - commands.md
      - Config keys: config.md
      - Python API: api.md
      - run-directory.md
      - promises.md
      - performance.md
      - architecture.md
