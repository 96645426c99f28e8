"""The reports of `mhc inspect` and `mhc compare`: one HTML page, its figures as images, and JSON."""
