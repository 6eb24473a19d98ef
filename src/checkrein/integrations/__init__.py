"""Ways into other people's graphs. Nothing else in the package imports these.

`tool_node` reads a reply (`replies`) and runs it (`steps`). Under `create_agent`, each of the
`guarded_tools` does so for its own call, and they meet in a `gathering`. The `middleware` opens the
task, and `turns` records each request to the model.
"""
