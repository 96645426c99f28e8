"""What `mhc train` is made of: data, recipes, expert balancing and the trainer. No name here is public."""
