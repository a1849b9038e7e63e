"""Blind and piloted separation of spectrograms. Nothing here knows of microphones, networks or files."""
