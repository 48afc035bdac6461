"""The runtime: nodes, their context, and the journal that makes them durable."""
