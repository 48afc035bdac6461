"""The layers round a call: budgets, guardrails, remedies, rules and approval. `pipeline` lists them."""
