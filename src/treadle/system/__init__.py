"""What Treadle asks of the operating system: files, cores, memory and GPUs."""
