"""One talker, live."""
