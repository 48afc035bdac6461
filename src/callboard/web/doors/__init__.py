"""Other protocols than our own API. Each is a view of the host's stream, and keeps no state."""
