"""What `kvrelay doctor --benchmark` runs: checks of answers, and speed against the floor."""
