"""`covary.install` puts this folder first on the search path that child processes inherit."""
