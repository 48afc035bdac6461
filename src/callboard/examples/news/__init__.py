"""A news desk: load an article, translate it, then summarise it and list the names in it."""
