"""Every effect has an identity, so that it is made once however it comes round again.

`identity` says which calls are equal, and `ledger` keeps the store's index in step with the journal. The
rest are layers on those two: `making`, `repeats`, `relatives` and `changed_code`, with `doubts` and `undo`.
"""
