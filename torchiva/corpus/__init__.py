"""From files to files: one recording of any length, or a whole corpus."""
