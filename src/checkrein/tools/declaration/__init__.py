"""Declaring a tool. `declare` makes a `Contract`, which is all that the rest knows of a tool."""
