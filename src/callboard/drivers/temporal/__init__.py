"""The cluster's driver: Temporal decides which worker advances a run, and when. The store has all else."""
