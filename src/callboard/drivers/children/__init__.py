"""A large map on a cluster: its items are dealt out to child runs, which any worker may advance.

Neither code nor items travel. A child finds both by replaying its parent up to the map (`scout`), and runs
its share of the items in a journal of its own (`child`). The parent lends out its budget (`loans`), and
watches until every child has ended or waits (`family`).
"""
