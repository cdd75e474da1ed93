"""What Perdure does with LangChain's models and tools."""
