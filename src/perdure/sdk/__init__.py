"""Running Perdure inside the user's own process."""
