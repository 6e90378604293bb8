"""The Flower ServerApp. It adds ciphertexts and keeps the ledger, and can read no weight."""
