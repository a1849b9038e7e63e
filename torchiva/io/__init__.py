"""Files and byte streams: audio, tables, geometry and time marks."""
