"""Run migrations inside the transaction that `moetune.db.migrate` holds."""

from alembic import context

from moetune.db.schema import metadata

context.configure(
    connection=context.config.attributes["connection"],
    target_metadata=metadata,
    transactional_ddl=True,
    render_as_batch=True,
)
context.run_migrations()
