"""Finding and importing users' graphs, with their perdure.toml and langgraph.json."""
