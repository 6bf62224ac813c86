"""Alembic's scripts. A revision is named by the four digits that begin its file name."""
