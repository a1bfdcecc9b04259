"""What every op gets: a primitive, `vmap`, derivatives, sharding, and the choice of a kernel."""
