site_name: checkrein
site_description: A LangGraph tool-calling agent that can be trusted with real tools.
use_directory_urls: false # so that the site also works from a folder
exclude_docs: "*.py"
hooks: [docs/commands.py]

nav:
  - Home: index.md
  - quickstart.md
  - Guard your agent:
      - create-agent.md
      - tool-node.md
      - langchain-tools.md
  - Build an agent:
      - tools.md
      - models.md
      - local-model.md
      - documents.md
      - builtin-tools.md
      - context.md
      - attachments.md
      - delegation.md
      - studio.md
  - Set the rules:
      - writes.md
      - actions.md
      - limits.md
      - budgets.md
      - security.md
  - Operate it:
      - server.md
      - apps.md
      - deploy.md
      - operate.md
      - privacy.md
      - traces.md
      - evaluation.md
  - Look it up:
      - reference.md
      - commands.md
      - details.md
      - glossary.md
      - architecture.md
  - Benchmarks:
      - benchmarks.md
      - benchmarks/crashes.md
      - benchmarks/operations.md
      - benchmarks/quality.md
      - benchmarks/documents.md
      - benchmarks/embedded-model.md

theme:
  name: material
  font: false # no request to a font service
  features: [content.code.copy, navigation.sections, navigation.footer, search.highlight]
  palette:
    - media: "(prefers-color-scheme: light)"
      scheme: default
    - media: "(prefers-color-scheme: dark)"
      scheme: slate

markdown_extensions:
  - toc: {permalink: true}
  - pymdownx.highlight
  - pymdownx.superfences

plugins:
  - search:
      separator: '[\s\-.,:!=\[\]()"`/、（）]+'
  - mkdocstrings:
      handlers:
        python:
          paths: [src]
          options:
            docstring_options: {warn_missing_types: false, warn_unknown_params: false}
            docstring_section_style: list
            filters: ["!^_", "!^model_"]
            members_order: source
            merge_init_into_class: true
            separate_signature: true
            show_bases: false
            show_root_heading: true
            show_signature_annotations: true
            show_source: false

validation:
  omitted_files: warn
  absolute_links: warn
  unrecognized_links: warn
  anchors: warn
