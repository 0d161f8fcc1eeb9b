"""The builder's process: its limits, its turn on the device, its lease and its ledger."""
