"""Products, factorisations and the precision that they run in."""
