"""The mask network, the localizer network, the phase-map CNN, and their features."""
