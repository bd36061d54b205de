"""A seeded simulation, in virtual time, of the harm that real breakers let through."""
