"""LangGraph's checkpointer and Store on Perdure's database, and all SQL on their tables."""
