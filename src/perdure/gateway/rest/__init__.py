"""The REST API. Each route checks access, and calls the client or `control`."""
