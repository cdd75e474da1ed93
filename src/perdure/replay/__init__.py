"""A thread's two records, and replaying each beside the other. Private."""
