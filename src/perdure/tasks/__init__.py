"""What a running task can reach: its context, budgets, events, waits, artifacts and the Store."""
