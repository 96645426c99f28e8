"""Each reader takes one file, and yields its documents."""
