"""What `load_pretrained` and `from_torch` share: name rules, the report, and torch objects."""
