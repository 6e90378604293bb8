"""What every role shares: settings, kits, the weight layout, keyed derivations, the ledger and CKKS."""

from fedcip_common.flower.environment import go_offline

go_offline()
