"""The scaling study: real jobs at a site, and a simulation of the same jobs."""
