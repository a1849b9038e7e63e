"""Which microphones can be trusted, and when."""
