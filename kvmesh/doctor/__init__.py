"""`kvmesh doctor`: what makes sharing slow or impossible, and what to do about it."""
