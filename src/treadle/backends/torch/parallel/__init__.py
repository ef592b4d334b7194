"""Tensor parallelism. Rank 0, the driver, has the engine; the followers repeat its steps.

Sums go through torch.distributed. Commands go through a socket to each follower, on which it can
wait for any length of time, and which closes when the process at either end dies.
"""
