"""Tables, queries and transactions, on every database."""
