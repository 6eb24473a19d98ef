"""The loop. Read `wiring` and `routes` first, then `nodes`. `runner` starts and resumes it."""
