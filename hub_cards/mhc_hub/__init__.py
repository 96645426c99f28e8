"""Model cards and publishing, for `mhc push`. It has no public names."""
