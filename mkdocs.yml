site_name: agent-utilities
site_description: Run a planner and its specialist agents under a budget that the run cannot pass.
theme:
  name: material
  font: false
nav:
  - index.md
  - graphs.md
  - budgets.md
  - results.md
  - resuming.md
  - store.md
  - audit.md
  - gateway.md
  - writes.md
  - polling.md
  - approvals.md
  - ssh.md
  - guards.md
  - spending.md
  - limits.md
  - internals.md
markdown_extensions:
  - tables
  - pymdownx.superfences
validation:
  omitted_files: warn
  unrecognized_links: warn
  anchors: warn
