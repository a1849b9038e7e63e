"""Where the talkers are."""
