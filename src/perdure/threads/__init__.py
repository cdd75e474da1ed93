"""A thread's rules. Each function works within one transaction, and leaves SQL to `storage`."""
