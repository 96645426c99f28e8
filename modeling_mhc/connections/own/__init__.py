"""Users' own kinds, and the code that a model carries for one."""
