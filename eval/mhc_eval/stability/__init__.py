"""The numbers behind `mhc inspect` and `mhc compare`."""
