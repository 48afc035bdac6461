"""The store's logic, once for every database.

Statements are in SQLite's dialect, which the PostgreSQL store translates. SQLite has one writer at a time.
PostgreSQL has many, so statements also name the rows to lock, as /* FOR UPDATE */, always in the order:
lease, run, request, claim. `clock()` is the database's own time.
"""

from callboard.stores.sql.effects import SQLEffects
from callboard.stores.sql.leases import Leases
from callboard.stores.sql.removal import Removal
from callboard.stores.sql.requests import Requests
from callboard.stores.sql.runs import SQLJournals, SQLListings
from callboard.stores.sql.search import Searching
from callboard.stores.sql.shelves import SQLShelves


class SQLStore(SQLJournals, Leases, SQLEffects, SQLListings, Requests, Searching, Removal, SQLShelves):
    pass
