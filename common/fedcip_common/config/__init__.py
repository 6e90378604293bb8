"""Settings, and the arithmetic of rounds, cycles and shares."""
