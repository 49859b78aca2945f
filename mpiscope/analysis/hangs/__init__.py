"""Why a run has stopped.

`evidence` says what each rank is doing, `counts` what is under way between them, `dependencies`
whom each waits for and `graph` who seems stuck. `wait_for` puts them together for the `rules`, one
a kind of hang. `causes` turns what those find into findings, which only `proof` makes certain.
"""
