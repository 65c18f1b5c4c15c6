"""`routing serve`: an OpenAI-compatible proxy in front of the router's models."""
