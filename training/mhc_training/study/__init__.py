"""`mhc compare`: its arms, its runs and what they will cost."""
