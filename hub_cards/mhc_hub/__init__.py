"""Gets a model to its users: cards, publishing, export and serving. It has no public names."""
