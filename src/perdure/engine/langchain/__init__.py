"""What Perdure does with LangChain's models, tools and messages."""
