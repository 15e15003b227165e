"""Tools: how they are declared, named, run and recorded."""
