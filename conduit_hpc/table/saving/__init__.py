"""Tables on disk: our own HDF5 files, and other projects' data sets. Only this package loads h5py."""
