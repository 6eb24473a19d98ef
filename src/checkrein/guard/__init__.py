"""Judges, decides and runs calls. It knows no graph and no model.

`api` is the public face, and `runner` starts and resumes tasks. One write passes through:

    gates        judges it, and `duplicates` says whether it repeats another
    approval     puts it into the inbox, if a person must decide
    decisions    reads that person's decision, which `rulings` checks and stores
    execution    runs the calls of its reply in order, each through `one_call`
    recheck      checks it again, just before it runs
    writes       claims it, runs one `attempt` at a time, and stores the outcome
    results      makes its `ToolMessage`, or `late_results` does if the task has moved on

`direct` takes a call along this path with no model, for `Guard.call` and after a decision.

Some words are used only in the code:

    ticket       the id that a call has, or would have, in the table of calls
    fingerprint  a digest of a call's tool and arguments
    held         a call that keeps its place in its reply while the task is stopped
    owed         a call that must run even if its task never goes on, such as an approved one
    due          a task that nothing holds up, so that `recover` goes on with it
    in doubt     a write that may have taken effect
"""
