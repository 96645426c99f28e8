"""Users' own kinds: how a class is registered, how it is recognised later, and which of its source is saved."""
