"""Loading a thread's state for a step, editing it, and logging how it changes."""
