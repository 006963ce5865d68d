site_name: agent-utilities
site_description: Run a planner and its specialist agents under a budget that the run cannot pass.
theme:
  name: material
  font: false
nav:
  - index.md
  - tutorial.md
  - limits.md
  - Guides: [chat.md, fan-out.md, tool-loop.md, migrating.md]
  - Define and run: [graphs.md, graph-files.md, commands.md, results.md, streaming.md, testing.md]
  - Limit spending: [budgets.md, guards.md, any-code.md, caching.md, quotas.md]
  - Talk with people: [approvals.md, background.md, front-ends.md]
  - Reach outside: [gateway.md, writes.md, polling.md]
  - Keep and inspect: [resuming.md, store.md, observing.md, audit.md]
  - Serve: [service.md, workers.md]
  - Reference: [api.md, spending.md, internals.md]
plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [.]
          options:
            heading_level: 3
            show_root_heading: true
            show_root_full_path: false
            show_source: false
            show_bases: false
            show_signature_annotations: true
            separate_signature: true
            members_order: source
            show_if_no_docstring: true
            filters:  # Members that only the engine uses.
              - "!^_"
              - "!^(model_config|secret_fields|validation|of_one|team|roles|wrapper_up|reserved_ids|caps|describe)$"
              - "!^(arguments|is_an_agent|is_async|gives_a_list|can_map|waits_for)$"
              - "!^(prefix|has_method|scrubber|credentials_in_order|secrets|added_to|over|delay_after)$"
              - "!^(usage_limits|repeat_detector|address|host_keys|client_keys|family_of|needs_approval)$"
markdown_extensions:
  - tables
  - toc: {toc_depth: 3}
  - pymdownx.highlight
  - pymdownx.superfences
validation:
  omitted_files: warn
  unrecognized_links: warn
  anchors: warn
