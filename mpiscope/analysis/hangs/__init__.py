"""Why a run has stopped.

`evidence` says what each rank is doing, `dependencies` whom it waits for, `graph` who is stuck and
`doubts` who might move after all. `wait_for` puts them together for the `rules`, one a kind of
hang, and `causes` turns what those find into findings.
"""
