"""The names of the targets that have table files."""

from moetune.targets.table_owners import table_owners

ENGINES = tuple(table_owners())
