"""What a checkpoint says about itself."""
