site_name: fogorch
site_description: Runs Compose files on fleets of small, badly connected machines, with no control plane.
site_dir: site
use_directory_urls: false  # So that the site can be read from disk. Only its search needs a web server.
strict: true

theme:
  name: material
  font: false  # The theme's fonts come from a CDN.
  features: [content.code.copy, navigation.footer, navigation.tabs, search.highlight]
  palette:
    - {media: "(prefers-color-scheme: light)", scheme: default, primary: blue grey}
    - {media: "(prefers-color-scheme: dark)", scheme: slate, primary: blue grey}

extra_css: [assets/manual.css]
hooks: [docs/hooks/repository.py]
exclude_docs: /hooks/

validation:
  omitted_files: warn
  absolute_links: warn
  unrecognized_links: warn
  anchors: warn

markdown_extensions:
  - toc:
      permalink: true
      toc_depth: 3
      slugify: !!python/object/apply:pymdownx.slugs.slugify {kwds: {case: lower}}  # The same anchors as GitHub's.
  - pymdownx.superfences:
      custom_fences:
        - {name: mermaid, class: mermaid, format: !!python/name:pymdownx.superfences.fence_code_format ""}

# Every page must be listed here. Each takes its title from its first heading.
nav:
  - Start:
      - index.md
      - tutorial.md
      - limits.md
  - Guides:
      - Run a cluster:
          - guides/install.md
          - guides/operating.md
          - guides/users.md
          - guides/zones.md
          - guides/topology.md
      - Deploy applications:
          - guides/compose.md
          - guides/updates.md
          - guides/names.md
          - guides/data.md
          - guides/fencing.md
          - guides/rebalancing.md
      - Watch and react:
          - guides/dashboard.md
          - guides/monitoring.md
          - guides/taints.md
          - guides/memory.md
          - guides/anomalies.md
      - Train and serve models:
          - guides/federations.md
          - guides/model-registry.md
          - guides/serving.md
          - guides/semantic-cache.md
          - guides/twin.md
      - Experiment:
          - guides/simulator.md
          - guides/replay.md
          - guides/plugins.md
  - Reference:
      - reference/commands.md
      - reference/python.md
      - reference/compose-keys.md
      - reference/compose-files.md
      - reference/restarts.md
      - reference/runtimes.md
      - reference/metrics.md
      - reference/federations.md
      - reference/http-routes.md
      - reference/scenarios.md
      - reference/input-files.md
      - formats.md
      - benchmarks.md
      - changelog.md
  - How it works:
      - how-it-works/architecture.md
      - how-it-works/placement.md
      - how-it-works/zones.md
      - how-it-works/failure.md
      - how-it-works/updates.md
      - how-it-works/bindings.md
      - how-it-works/leases.md
      - how-it-works/estimates.md
      - how-it-works/detectors.md
      - how-it-works/learning.md
      - how-it-works/trust.md
      - how-it-works/blobs.md
      - how-it-works/topology.md
      - how-it-works/federations.md
      - how-it-works/semantic-cache.md
      - how-it-works/simulator.md
      - how-it-works/field-faults.md
      - how-it-works/sources.md
  - Contributing:
      - contributing.md
      - how-it-works/extending.md
