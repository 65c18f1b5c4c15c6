"""What methods run on: devices, language models and the training loop. Internal, and it needs torch."""
