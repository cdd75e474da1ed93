"""Both databases, and all of Perdure's SQL. The rules are in `threads`."""
