"""All talkers of a recording: their tracks, turns and voices."""
