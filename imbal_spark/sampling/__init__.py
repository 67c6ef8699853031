"""Samplers, by family, and the chain that runs several of them."""
