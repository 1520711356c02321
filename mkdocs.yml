site_name: covary
site_dir: build/site
use_directory_urls: false  # so that the built site opens from a folder
hooks: [docs/gallery.py, docs/hooks.py]
exclude_docs: |
  /*.py
  matplotlibrc
  __pycache__/
  *.md5
  *.pickle
  mg_execution_times.md
validation:
  omitted_files: warn
  unrecognized_links: warn
  anchors: warn

theme:
  name: material
  font: false  # it would come from the network
  features: [content.code.copy, navigation.footer, navigation.tabs, toc.integrate]
extra_css: [site.css]

markdown_extensions:
  - attr_list
  - pymdownx.arithmatex: {generic: true}  # docs/hooks.py typesets it
  - pymdownx.superfences
  - tables
  - toc: {permalink: true, toc_depth: 2}

plugins:
  - search
  - gallery:
      examples_dirs: examples/tutorials
      gallery_dirs: docs/tutorials
      filename_pattern: "^$"  # docs/gallery.py runs them, each in its own process
      within_subsection_order: FileNameSortKey
      capture_repr: []
      reset_modules: []
      download_all_examples: false
      inspect_global_variables: false
      min_reported_time: 3600  # a build's times are no benchmark
      remove_config_comments: true
      show_signature: false
  - autorefs  # links types to the headings that docs/hooks.py writes
  - mkdocstrings:
      handlers:
        python:
          paths: [src]
          options:
            docstring_options:
              warnings: false  # one entry may describe several arguments
              returns_multiple_items: false
              returns_named_value: false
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
  - Getting started:
      - Overview: index.md
      - getting-started.md
      - migrating.md
  - Tutorials: tutorials
  - Guides:
      - Regression:
          - fitting.md
          - structure.md
          - warps.md
          - multitask.md
      - Large data:
          - scaling.md
          - sparse.md
          - grids.md
          - devices.md
      - Other models:
          - laplace.md
          - variational.md
          - deep.md
          - pyro.md
          - extending.md
      - Sampling and optimisation:
          - paths.md
          - sampling.md
          - bayesian-optimisation.md
      - Tables:
          - command-line.md
          - tables.md
          - estimators.md
      - Shipping:
          - deploying.md
          - embedding.md
          - converting.md
          - inspecting.md
  - Reference:
      - public-api.md
      - limits.md
      - performance.md
      - model-file.md
      - glossary.md
      - changelog.md
      - API: []  # docs/hooks.py adds a page for each module
  - Internals:
      - architecture.md
      - contributing.md
