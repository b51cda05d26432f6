"""The command `params`."""

import math

from onnx_ops.cli.common import Model, Plugins, about, load_plugins, print_table, say


def params(model: Model, plugins: Plugins = None) -> None:
    """List the trainable weights."""
    from onnx_ops.training.weights.parameters import parameters

    load_plugins(plugins)
    with about(model):
        shapes = parameters(model)
    sizes = {name: math.prod(shape) for name, shape in shapes.items()}
    rows = [(name, list(shape), f"{sizes[name]:,}") for name, shape in shapes.items()]
    print_table(["Weight", "Shape", "Elements"], rows)
    say(f"{len(shapes)} weights, {sum(sizes.values()):,} elements")
