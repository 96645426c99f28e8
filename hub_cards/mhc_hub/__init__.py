"""Model cards and `mhc push`. It has no public names."""
