site_name: gradvalve
site_description: Decide what flows backward in PyTorch, and find out what did.
strict: true
exclude_docs: "*.py"
theme:
  name: material
  font: false
validation:
  omitted_files: warn
  anchors: warn
markdown_extensions:
  - pymdownx.highlight
  - pymdownx.superfences
plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [src]
          options:
            extensions: [docs/fence_examples.py]
            heading_level: 3
            merge_init_into_class: true
            separate_signature: true
            show_bases: false
            show_root_full_path: false
            show_root_heading: true
            show_source: false
nav:
  - Which one do I need?: index.md
  - install.md
  - surrogates.md
  - recipes.md
  - rules.md
  - hooks.md
  - recurrent.md
  - scan.md
  - handwriting.md
  - optimizers.md
  - long-runs.md
  - masks.md
  - doctor.md
  - findings.md
  - check-gradients.md
  - compatibility.md
  - distributed.md
  - trainers.md
  - gpu.md
  - coming-from.md
  - benchmarks.md
  - reference.md
  - extending.md
  - architecture.md
