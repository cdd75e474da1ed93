"""Types, formats and pure rules. It imports nothing else of Perdure."""
