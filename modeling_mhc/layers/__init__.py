"""What a layer needs in order to fuse its sublayers, and to report on them."""
