"""What every other package builds on: arrays, spaces, time steps, files, processes and signals."""
