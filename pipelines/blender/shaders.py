"""Construction of shader node trees."""

from typing import Any

from plumeforge.pipelines.blender.adapter import bpy


class ShaderGraph:
    """The node tree of a material or world, initially empty. An input is a constant or another node's output."""

    def __init__(self, owner: Any):
        self._tree = owner.node_tree
        self._tree.nodes.clear()

    def add_node(self, node_type: str, inputs: dict[Any, Any] | None = None, **properties: Any) -> Any:
        """Add a ShaderNode`node_type` with `inputs` by socket name or index, and return its output sockets."""
        node = self._tree.nodes.new(f"ShaderNode{node_type}")
        for name, value in properties.items():
            setattr(node, name, value)
        for socket, value in (inputs or {}).items():
            if isinstance(value, bpy.types.NodeSocket):
                self._tree.links.new(value, node.inputs[socket])
            else:
                node.inputs[socket].default_value = value
        return node.outputs

    def apply_math(self, operation: str, *operands: Any, clamp: bool = False) -> Any:
        """Return the result socket of a scalar operation. `clamp` limits it to [0, 1]."""
        return self.add_node("Math", dict(enumerate(operands)), operation=operation, use_clamp=clamp)[0]

    def apply_vector_math(self, operation: str, *operands: Any) -> Any:
        """Return the result socket of a vector operation."""
        return self.add_node("VectorMath", dict(enumerate(operands)), operation=operation)[0]

    def mix_colours(self, weight: Any, start: Any, end: Any) -> Any:
        """Return the socket that interpolates from `start` at a `weight` of 0 to `end` at 1."""
        return self.add_node("MixRGB", {0: weight, 1: start, 2: end})[0]
