"""The engine's only use of LangGraph's private names. `tests/compat/test_langgraph_internals.py` pins it."""
