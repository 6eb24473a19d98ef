"""Judges, decides and runs calls. It knows no graph and no model.

A call passes `gates`, waits in `approval` if a person must decide, and is run by `execution`. A
write goes through `writes`, and `duplicates` says whether it repeats another. `runner` starts and
resumes tasks, and `api` is its public face.
"""
