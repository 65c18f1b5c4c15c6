# Zensical's settings. build.py adds the home page and the two references, and builds in build/.
site_name: seatrial
docs_dir: site-source
site_dir: site
use_directory_urls: false # So that the site also opens from a folder.
extra_css: [site.css]

theme:
  font: false # The default fonts are fetched from another host.
  features: [content.code.copy, navigation.footer, navigation.tabs, navigation.top]
  palette:
    - { media: "(prefers-color-scheme: light)", scheme: default }
    - { media: "(prefers-color-scheme: dark)", scheme: slate }

markdown_extensions: [admonition, tables, pymdownx.highlight, pymdownx.superfences, toc: { permalink: true, toc_depth: 2 }]

plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [../src]
          options:
            docstring_options: { warn_missing_types: false }
            extensions: [../scripts/site/doctests.py]
            filters: ["!^_"]
            members_order: source
            merge_init_into_class: true
            separate_signature: true
            show_bases: false
            show_root_full_path: false
            show_root_heading: true
            show_signature_annotations: true
            show_source: false

nav:
  - Home: index.md
  - Guide:
      - getting-started.md
      - suite.md
      - predictions.md
      - python.md
      - intervals.md
      - input.md
      - points.md
      - drift.md
      - chamfer-loss.md
      - language-models.md
      - large-models.md
      - training.md
      - gpu.md
      - federation.md
      - proxy.md
      - cluster.md
      - scaling.md
  - Methods:
      - Models:
          - shap: methods/shap.md
          - lipschitz: methods/lipschitz.md
          - lipschitz radii: lipschitz-radii.md
          - margin: methods/margin.md
          - fare: methods/fare.md
          - metrics: methods/metrics.md
      - Data:
          - chamfer: methods/chamfer.md
          - procrustes: methods/procrustes.md
          - fair-centers: methods/fair-centers.md
          - graph: methods/graph.md
      - Training:
          - foam: methods/foam.md
          - faults: methods/faults.md
      - Language models:
          - judge: judges.md
          - refusal-drift: methods/refusal-drift.md
          - fail-closed: methods/fail-closed.md
          - expected-harm: methods/expected-harm.md
          - knowing: methods/knowing.md
          - confirmation-bias: methods/confirmation-bias.md
          - fpo: methods/fpo.md
          - mora: methods/mora.md
      - Federation:
          - routing: methods/routing.md
          - multiview: methods/multiview.md
      - claims.md
  - Project:
      - CHANGELOG.md
      - formats.md
      - lipschitz-proofs.md
      - architecture.md

extra:
  # The modules whose `__all__` is public. The API reference and tests/test_public_surface.py read this list.
  api:
    - seatrial
    - seatrial.cli
    - seatrial.commands
    - seatrial.datasets
    - seatrial.llm
    - seatrial.optim
    - seatrial.testing
    - seatrial.data.chamfer
    - seatrial.data.fair_centers
    - seatrial.data.graph
    - seatrial.data.procrustes
    - seatrial.models.fare
    - seatrial.models.faults
    - seatrial.models.lipschitz
    - seatrial.models.margin
    - seatrial.models.metrics
    - seatrial.models.shap
    - seatrial.llm.confirmation_bias
    - seatrial.llm.expected_harm
    - seatrial.llm.fail_closed
    - seatrial.llm.fpo
    - seatrial.llm.judging
    - seatrial.llm.knowing
    - seatrial.llm.mora
    - seatrial.llm.refusal_drift
    - seatrial.federated
    - seatrial.federated.multiview
    - seatrial.federated.routing
    - seatrial.federated.routing.proxy
    - seatrial.io.answerers
    - seatrial.io.certificates
    - seatrial.io.conversations
    - seatrial.io.detectors
    - seatrial.io.images
    - seatrial.io.local_certificates
    - seatrial.io.networks
    - seatrial.io.questions
    - seatrial.io.routers
    - seatrial.io.tables
