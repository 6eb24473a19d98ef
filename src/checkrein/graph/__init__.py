"""The loop. Read `wiring` and `routes` first; then each node is one file."""
