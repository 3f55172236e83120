"""Results as metrics: their names, their bounded series, and the two ways out."""
