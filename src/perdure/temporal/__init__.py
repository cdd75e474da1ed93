"""Reaching Temporal: a real cluster, or the embedded server."""
