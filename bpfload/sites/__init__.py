"""Probe definitions, the sites that they resolve to, and the prologue for each site."""
