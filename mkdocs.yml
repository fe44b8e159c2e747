site_name: cl_jax
exclude_docs: examples/__pycache__
validation:
  anchors: warn
  omitted_files: warn
nav:
  - Home: index.md
  - Tutorials:
      - An experiment: experiment-tutorial.md
      - Your own loop: loop-tutorial.md
      - The classifier: classifier-tutorial.md
      - A language model: language-tutorial.md
  - Manual:
      - folders.md
      - runs.md
      - methods.md
      - sxda.md
      - plasticity.md
      - protocols.md
      - data.md
      - backbones.md
      - classifier.md
      - heads.md
      - language.md
      - export.md
      - api.md
      - loop.md
      - own-models.md
      - glossary.md
  - reference.md
  - Results:
      - Overview: results.md
      - results/classifier.md
      - results/language.md
      - results/backbones.md
      - results/sparse.md
      - results/plasticity.md
      - results/digits.md
      - results/split-mnist.md
      - results/online.md
      - results/ablation.md
      - results/thesis.md
      - results/author.md
      - results/hundred-tasks.md
      - results/imm.md
      - results/protect.md
      - results/regression.md
      - results/control.md
      - results/tuning.md
      - performance.md
  - architecture.md
markdown_extensions: [tables, pymdownx.highlight, pymdownx.superfences]
plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [.]
          options:
            filters: ["!^_", "^__call__$"]
            heading_level: 3
            members_order: source
            merge_init_into_class: true
            show_root_heading: true
            show_source: false
