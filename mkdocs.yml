site_name: stepsize
site_description: Find the learning rate and schedule for a training job, and apply them exactly.
exclude_docs: "*.py"
theme:
  name: material
  font: false
  palette: {primary: deep orange}
  features: [content.code.copy, navigation.sections]
markdown_extensions:
  - pymdownx.highlight
  - pymdownx.superfences
  - toc: {permalink: true}
validation:
  omitted_files: warn
  anchors: warn
plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [src]
          options:
            heading_level: 3
            merge_init_into_class: true
            members_order: source
            show_bases: false
            show_root_heading: true
            show_root_full_path: false
            show_source: false
            filters: ["!^_", "!^on_"]
nav:
  - Overview: index.md
  - Find a rate: [tuning.md, commands.md, large-models.md, long-searches.md, quick-checks.md]
  - Train with it: [training.md, batch-size.md]
  - Apply a schedule: [choosing.md, schedules.md, frameworks.md, migration.md]
  - Understand a finished run: [logs.md]
  - Reference: [cli.md, api.md, benchmarks.md]
