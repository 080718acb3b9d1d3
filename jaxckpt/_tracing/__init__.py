"""A model's jaxpr as a flat graph of operations, which shows the order in which its layers run."""
