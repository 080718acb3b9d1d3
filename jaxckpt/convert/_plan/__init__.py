"""The plan, which maps tensors to leaves: how it is built, stored as JSON and applied."""
