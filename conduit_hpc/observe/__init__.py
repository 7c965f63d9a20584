"""What a job tells its user."""
