"""What users write: recipes, sites and the run's settings."""
