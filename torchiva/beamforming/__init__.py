"""The weighted multichannel Wiener filter, for clips and streams."""
