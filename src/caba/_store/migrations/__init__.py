"""The ledger's schema, as Alembic migrations. Signed entries are never rewritten."""
