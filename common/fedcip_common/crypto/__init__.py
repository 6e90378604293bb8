"""Keys, derivations and signatures."""
