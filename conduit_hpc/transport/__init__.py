"""How bytes travel: mapped channels from a client to its owner, and MPI between owners."""
