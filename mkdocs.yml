site_name: flight
site_description: Federated learning research on PyTorch Lightning
use_directory_urls: false  # so that site/index.html opens without a server

theme:
  name: material
  font: false  # the reader's own fonts, so that no page fetches any
  features: [content.code.copy, navigation.footer, navigation.indexes, toc.follow]
  palette:
    - {media: "(prefers-color-scheme: light)", scheme: default}
    - {media: "(prefers-color-scheme: dark)", scheme: slate}
extra_css: [site.css]

hooks: [tools/mkdocs_hooks.py]

validation:
  omitted_files: warn
  absolute_links: warn
  unrecognized_links: warn
  anchors: warn

markdown_extensions:
  - tables
  - pymdownx.highlight
  - pymdownx.superfences
  - toc:
      permalink: true
      # Headings get the anchors that they have when a page is read in the repository.
      slugify: !!python/object/apply:pymdownx.slugs.slugify {kwds: {case: lower}}

plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [.]
          options:
            allow_inspection: false  # the source is read, not run
            docstring_section_style: list
            heading_level: 2
            members: false  # each page names those that it shows
            merge_init_into_class: true
            separate_signature: true
            show_root_full_path: false
            show_root_heading: true
            show_signature_annotations: true
            show_source: false

nav:
  - Contents: index.md
  - Install: install.md
  - Guides:
      - guides/first-experiment.md
      - guides/sweep.md
      - guides/own-images.md
      - guides/own-module.md
      - guides/new-method.md
      - guides/new-aggregator.md
      - guides/gpu-and-cluster.md
  - concepts.md
  - Methods:
      - methods.md
      - self-supervised.md
      - newer-methods.md
      - server-methods.md
      - personalisation.md
      - conditions.md
      - atc.md
  - Topics:
      - configuration.md
      - data.md
      - sites.md
      - runs.md
      - scores.md
      - evaluation.md
      - analysis.md
      - wandb.md
      - clusters.md
      - engines.md
      - lightning.md
      - adapters.md
      - extending.md
      - client-rules.md
  - Results:
      - results.md
      - results-supervised.md
      - speed.md
  - Reference:
      - reference/index.md
      - reference/settings.md
      - Python:
          - reference/flight.md
          - reference/aggregators.md
          - reference/analysis.md
          - reference/compression.md
          - reference/conditions.md
          - reference/data.md
          - reference/data.pictures.md
          - reference/errors.md
          - reference/evaluation.md
          - reference/evaluation.finetune.md
          - reference/evaluation.linear.md
          - reference/faults.md
          - reference/functional.md
          - reference/models.md
          - reference/privacy.md
          - reference/rules.md
          - reference/samplers.md
          - reference/text.md
          - reference/tracking.md
      - stability.md
      - architecture.md
