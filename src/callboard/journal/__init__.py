"""What is stored: the format of entries, the records beside them, and the interface of a store."""
