"""What every part stands on: threads and loops, deadlines, digests, settings and plain data."""
