"""Energy from samples: a point's evidence, or a log that a vendor's tool recorded."""
