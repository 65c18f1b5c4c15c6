"""Methods that measure and harden a trained model."""
