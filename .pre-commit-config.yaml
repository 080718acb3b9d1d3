# Set up with `pip install pre-commit && pre-commit install`. `make lint` also runs mypy and the
# import rules.
repos:
  - repo: https://github.com/astral-sh/ruff-pre-commit
    # Keep this within the range of the "lint" extra in pyproject.toml.
    rev: v0.17.8
    hooks:
      - id: ruff-check
        args: [--fix]
      - id: ruff-format
