"""All SQL, and all that differs between SQLite, PostgreSQL and MySQL."""
