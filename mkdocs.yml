site_name: jaxml
site_description: Classical machine learning as pure JAX functions
use_directory_urls: false
exclude_docs: |
  *.py
  *.json
  __pycache__/
hooks: [docs/hooks.py]
extra_css: [site.css]
validation:
  omitted_files: warn
  unrecognized_links: warn
  anchors: warn

theme:
  name: material
  font: false
  features: [content.code.copy, navigation.footer, search.highlight]

markdown_extensions:
  - pymdownx.arithmatex: { generic: true }
  - pymdownx.highlight
  - pymdownx.superfences
  - toc: { permalink: true, toc_depth: 2 }

plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          options:
            docstring_section_style: list
            filters: ["!^_"]
            inherited_members: true
            members_order: source
            separate_signature: true
            show_bases: false
            show_if_no_docstring: true
            show_labels: false
            show_root_toc_entry: false
            show_source: false

# docs/hooks.py adds the notebooks, and a page of reference for each module.
nav:
  - First steps: index.md
  - Models:
      - classification.md
      - svm.md
      - linear.md
      - glm.md
      - gaussians.md
      - clustering.md
      - quantization.md
      - pca.md
      - anomalies.md
      - recommenders.md
  - A study:
      - tables.md
      - evaluation.md
      - saving.md
  - Going further:
      - conventions.md
      - jax.md
      - recipes.md
      - scale.md
      - scikit-learn.md
  - Notebooks: []
  - Reference:
      - reference.md
  - The project:
      - speed.md
      - speed-details.md
      - sizes.md
      - architecture.md
      - development.md
