"""Coordination between the processes of a `jax.distributed` job."""
