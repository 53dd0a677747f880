"""Training of the motion segmentation network."""
