"""`gym-host check`: the faults that make a plugin's reward untrustworthy or its host slow."""
