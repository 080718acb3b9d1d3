"""Training state: `Checkpoint` and its runs, single saves, and the config entry points."""
