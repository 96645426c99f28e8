"""Where the runs of a study are trained: in this process, in several on this machine, or on a SLURM cluster."""
