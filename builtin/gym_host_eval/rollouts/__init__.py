"""Read and write rollouts files, and the setup that they record."""
