"""Who is calling the gateway, and what they may do."""
