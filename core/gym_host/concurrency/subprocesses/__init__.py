"""`run_in_process`, and the warm processes behind it."""
