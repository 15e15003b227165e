"""The PostgreSQL engine, and the private server that it can run on."""
