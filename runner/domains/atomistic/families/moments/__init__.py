"""The default potential: a one-hop network on the spherical moments of each atom's neighbours."""
