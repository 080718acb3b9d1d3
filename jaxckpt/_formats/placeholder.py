"""Placeholders for the objects in a PyTorch file whose classes jaxckpt does not load."""

import dataclasses
from typing import Any

import jax


@jax.tree_util.register_pytree_with_keys_class
@dataclasses.dataclass(repr=False, eq=False)
class Placeholder:
    """The stored data of an object whose class was not imported.

    Each entry of `fields` can also be read as an attribute, as in `args.learning_rate`.

    Attributes:
        placeholder_for: The class or function that the file names, such as "argparse.Namespace".
        fields: The object's attributes. Constructor arguments are under `_args`, list items under
            `_items`, and a state that is not a dict of attributes under `_state`.
    """

    placeholder_for: str
    fields: dict[str, Any] = dataclasses.field(default_factory=dict)

    def __getattr__(self, name: str) -> Any:
        # A file must not supply special attributes: `__array_interface__` could point anywhere.
        if not name.startswith("__") and name in vars(self).get("fields", ()):
            return self.fields[name]
        raise AttributeError(f"This placeholder has no attribute {name!r}.")

    def __repr__(self) -> str:
        return f"<placeholder for {self.placeholder_for}({', '.join(self.fields)})>"

    def tree_flatten_with_keys(self) -> tuple[list[tuple[Any, Any]], Any]:
        children = [(jax.tree_util.GetAttrKey(name), item) for name, item in self.fields.items()]
        return children, (self.placeholder_for, tuple(self.fields))

    @classmethod
    def tree_unflatten(cls, static: Any, children: Any) -> "Placeholder":
        return cls(static[0], dict(zip(static[1], children, strict=True)))
