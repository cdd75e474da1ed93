"""Loading users' graphs, and running them one task at a time. Private."""
