"""A store's ledger, its files, and the state that its entries add up to."""
