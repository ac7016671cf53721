site_name: revcore
site_description: Differentiate deep computations without keeping their activations.
use_directory_urls: false  # So that site/index.html works from the disk.

theme:
  name: material
  font: false
  features: [content.code.copy, navigation.footer]

nav:
  - Introduction: index.md
  - Wrapping a Torch model: wrap.md
  - Wrapping a JAX loss: jax-wrap.md
  - Simulation: simulation.md
  - Reversible networks: reversible.md
  - Blocks: blocks.md
  - Choosing a strategy: strategies.md
  - Exactness and the guard: exactness.md
  - Torch, JAX and Flax: frameworks.md
  - Custom gradients: rules.md
  - Offloading: offload.md
  - Distributed training: distributed.md
  - Moving from another library: migration.md
  - Known limits: limits.md
  - Benchmarks: benchmarks.md
  - Reference: reference.md
  - How it works: architecture.md

exclude_docs: |
  /refresh_benchmarks.py
  __pycache__/

validation:
  omitted_files: warn
  unrecognized_links: warn
  anchors: warn

markdown_extensions:
  - pymdownx.highlight
  - pymdownx.superfences
  - toc:
      permalink: true

plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [., backends]
          options:
            # The source is only parsed, so building needs no framework.
            allow_inspection: false
            preload_modules: [revcore_torch, revcore_jax]
            docstring_section_style: list
            docstring_options:
              warn_missing_types: false
            filters: ["!^_", "^__call__$", "!^(guard|spans|destination|extra_repr|setup)$"]
            heading_level: 3
            inherited_members: true
            members_order: source
            merge_init_into_class: true
            separate_signature: true
            show_bases: false
            show_root_heading: true
            show_root_full_path: false
            show_source: false
