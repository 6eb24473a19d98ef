"""Declaring a tool. `arguments` types what goes into it, and `values` converts what comes out."""
