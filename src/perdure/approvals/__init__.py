"""Approvals: asking for a grant, checking it, and signed answers. Private."""
