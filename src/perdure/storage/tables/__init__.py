"""The SQL for Perdure's own tables, one module for each. The rules are in `threads`."""
