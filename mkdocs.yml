site_name: jaxent
site_description: Information measures and maximum-entropy models in JAX
use_directory_urls: false
exclude_docs: |
  *.py
  __pycache__/

theme:
  name: material
  font: false
  features: [navigation.sections, navigation.footer, content.code.copy]

extra_css: [style.css]
hooks: [docs/hooks.py]

validation:
  omitted_files: warn
  unrecognized_links: warn
  anchors: warn

markdown_extensions:
  - admonition
  - pymdownx.arithmatex:
      generic: true
  - pymdownx.highlight
  - pymdownx.superfences
  - toc:
      permalink: true
      toc_depth: 3

plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [.]
          options:
            docstring_style: google
            docstring_section_style: list
            heading_level: 3
            members_order: source
            separate_signature: true
            show_bases: false
            show_root_heading: true
            show_root_full_path: false
            show_source: false

nav:
  - Start: index.md
  - Guide:
      - The mathematics: mathematics.md
      - Information measures: measures.md
      - Stating a problem: problems.md
      - Data and labels: data.md
      - Labelling sequences: sequences.md
      - Ising and Potts models: networks.md
      - Densities: densities.md
      - Your own family: families.md
      - Choosing a solver: solvers.md
      - Sweeps and derivatives: sweeps.md
      - From a laptop to a cluster: devices.md
      - Inference and diagnosis: inference.md
      - Conventions and sharp edges: conventions.md
      - Coming from other libraries: migrating.md
  - Project:
      - Performance: performance.md
      - Architecture: architecture.md
  - API reference:
      - Measures: api/measures.md
      - Problems and features: api/problems.md
      - Solving and the dual: api/solving.md
      - Inference: api/inference.md
      - Estimators, plots and data: api/extras.md
