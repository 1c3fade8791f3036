"""Training on the simulator, and adaptation to a patient."""
