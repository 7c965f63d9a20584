"""Tables: what a row is, where it is kept and how it is drawn. Nothing here knows of MPI."""
