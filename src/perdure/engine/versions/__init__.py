"""Graph versions: computing one, and moving a thread from one to another."""
