"""The database: LangGraph's checkpoints and store, and Perdure's own tables. Private."""
