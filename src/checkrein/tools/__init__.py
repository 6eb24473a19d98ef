"""Declaring, judging and executing calls. Nothing here imports LangGraph.

Start with `executor`. It sends each call through `gates`, to `approval` if a person must decide,
and then to `execution`. `arguments` types what goes in, and `values` converts what comes out.
"""
