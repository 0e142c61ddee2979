"""Studies: a run for each combination of some keys' values, each in a run folder of its own.

`values` reads what is to vary, and `folder` names and records the runs. `study` checks and makes
them, and `commands` says what one is for `zoo compare` and for `zoo fit`.
"""
