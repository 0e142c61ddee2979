site_name: continuum-zoo
site_description: Networks that live on a continuum, each compared with its infinite-width twin
use_directory_urls: false  # so that the pages also open from a disk

# The pages ask nothing of the network. A web font would, and so would a `repo_url`.
theme:
  name: material
  font: false
  features: [content.code.copy, navigation.footer, navigation.sections]
  palette:
    - {media: "(prefers-color-scheme: light)", scheme: default}
    - {media: "(prefers-color-scheme: dark)", scheme: slate}
extra_css: [manual.css]

validation:
  omitted_files: warn
  absolute_links: warn
  unrecognized_links: warn
  anchors: warn

markdown_extensions:
  - pymdownx.highlight
  - pymdownx.superfences
  - toc: {permalink: true, toc_depth: 3}

plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [.]
          options:
            heading_level: 3
            show_root_heading: true
            show_source: false
            show_bases: false
            members: false
            merge_init_into_class: true
            separate_signature: true
            line_length: 80
            docstring_section_style: list
            docstring_options: {warnings: false}

nav:
  - Start:
      - A first comparison: index.md
      - Your own model: own-model.md
      - Your own data: own-data.md
  - Compare:
      - Comparing: comparing.md
      - Studies of many runs: studies.md
      - Explaining the gap: explaining.md
  - Families:
      - Continuous hidden layers: continuous-hidden.md
      - Point clouds: point-clouds.md
      - Scans: scans.md
      - Function machines: function-machines.md
      - Your own functions: function-data.md
  - Twins:
      - Kernels: twins.md
      - Regression and classification: regression.md
      - On large data: features.md
      - Finite networks: finite.md
  - Train and predict:
      - Training: training.md
      - Tuning at one width for all: mup.md
      - Trained models: predicting.md
  - Figures:
      - Twins' scores: figures-twins.md
      - Continuous hidden layers: figures-continuous.md
      - Shapes: figures-shapes.md
      - Scans: figures-scans.md
      - Functions: figures-functions.md
      - Studies and noise: figures-studies.md
      - Kernels' speed and error: figures-kernels.md
      - Other speeds: figures-speed.md
      - Limits: limits.md
  - Reference:
      - API: api.md
      - Rules: rules.md
      - Methods: methods.md
      - Model cards: cards.md
      - Formats:
          - Images, tables and tensors: formats-data.md
          - Points: formats-points.md
          - Functions: formats-functions.md
          - Recipes and runs: formats-runs.md
          - Models and predictions: formats-models.md
      - Extending the zoo: extending.md
      - Architecture: architecture.md
