site_name: jclogit
theme: readthedocs
nav:
  - index.md
  - tutorial.md
  - switching.md
  - Guides by design:
      - nested.md
      - crossover.md
      - sccs.md
      - panel.md
      - choice.md
      - slopes.md
      - smooths.md
      - reporting.md
  - Reference:
      - data.md
      - inference.md
      - exact.md
      - wide.md
      - jax.md
      - hardware.md
      - cli.md
      - method.md
      - glossary.md
      - benchmarks.md
      - api.md
plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          options:
            heading_level: 3
            inherited_members: true
            members_order: source
            merge_init_into_class: false
            separate_signature: true
            show_root_heading: true
            show_source: false
