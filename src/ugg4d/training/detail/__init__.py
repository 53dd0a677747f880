"""Training the detail decoder, with the model and DINOv2 frozen."""
