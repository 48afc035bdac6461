"""Market research: a manager plans, a person approves, and specialists write a cited report."""
