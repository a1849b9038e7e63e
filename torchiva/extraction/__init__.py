"""One talker of a recording."""
