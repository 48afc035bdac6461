"""Plans: their form, their faults, and carrying them out. `callboard.patterns.orchestrate` joins these."""
