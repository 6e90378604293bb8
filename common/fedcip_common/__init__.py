"""What every role shares: settings, kits, the weight layout, keyed derivations, the ledger and CKKS."""
