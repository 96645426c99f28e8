"""What the commands share: loading the model that one names, checking its weights, and writing files whole."""
