"""Run migrations inside the transaction that the ledger opened."""

from alembic import context

context.configure(connection=context.config.attributes["connection"], version_table="caba_schema")
context.run_migrations()
