"""Many recordings, over several processes, in runs that can be resumed."""
