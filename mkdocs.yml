site_name: covary
site_dir: build/site
use_directory_urls: false  # so that the built site opens from a folder
hooks: [docs/hooks.py]
exclude_docs: |
  hooks.py
  __pycache__/
validation:
  omitted_files: warn
  unrecognized_links: warn
  anchors: warn

theme:
  name: material
  font: false  # it would come from the network
  features: [content.code.copy, navigation.footer]

markdown_extensions:
  - attr_list
  - pymdownx.arithmatex: {generic: true}  # docs/hooks.py typesets it
  - pymdownx.superfences
  - tables
  - toc: {permalink: true, toc_depth: 2}

plugins:
  - search
  - autorefs  # links types to the headings that docs/hooks.py writes
  - mkdocstrings:
      handlers:
        python:
          paths: [src]
          options:
            docstring_options: {warnings: false}  # one entry may describe several arguments
            docstring_section_style: list
            heading_level: 3
            merge_init_into_class: true
            separate_signature: true
            show_bases: false
            show_attribute_values: false
            show_labels: false
            show_if_no_docstring: true
            show_root_full_path: false
            show_root_toc_entry: false  # docs/hooks.py writes the heading
            show_source: false

nav:
  - Overview: index.md
  - getting-started.md
  - From GPyTorch:
      - migrating.md
      - converting.md
  - Tables and the command line:
      - command-line.md
      - tables.md
      - estimators.md
      - model-file.md
  - Models:
      - fitting.md
      - scaling.md
      - devices.md
      - multitask.md
      - sparse.md
      - grids.md
      - warps.md
      - structure.md
      - laplace.md
      - variational.md
      - deep.md
      - sampling.md
      - paths.md
      - pyro.md
  - bayesian-optimisation.md
  - Shipping:
      - deploying.md
      - embedding.md
      - inspecting.md
  - performance.md
  - limits.md
  - Internals:
      - architecture.md
      - glossary.md
      - extending.md
  - API reference:  # docs/hooks.py adds a page for each module
      - public-api.md
