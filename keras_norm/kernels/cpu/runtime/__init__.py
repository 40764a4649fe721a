"""What the kernels run on: compiling, vectors, threads, and the entries for each framework."""
