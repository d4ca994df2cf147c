"""Renaming of a traced graph's functions after a hash of their content.

TensorFlow numbers its functions in the order in which a process traces them, and Keras numbers its
layers likewise. XLA's caches go by those names, so they would never recognise a graph that was
traced a second time, or by another process. TensorFlow has no option for stable names, so this
module edits the GraphDef itself.
"""

import functools
import hashlib
from collections.abc import Callable, Iterator
from typing import Any

from tensorflow.core.framework.function_pb2 import FunctionDef
from tensorflow.core.framework.graph_pb2 import GraphDef

NAME_PREFIX = "iclaudit_"  # The 32 digits of a hash follow it.
# These attributes hold names, and matter only for taking gradients or for placing ops on devices.
_NAMING_ATTRIBUTES = (
    "_class",
    "_gradient_op_type",
    "_user_specified_name",
    "backward_function_name",
    "forward_function_name",
)


def _drop_names(attributes: Any) -> None:
    """Delete from a protobuf attribute map the entries that name other nodes or functions."""
    for name in _NAMING_ATTRIBUTES:
        if name in attributes:
            del attributes[name]


def _callees(node: Any) -> Iterator[Any]:
    """Yield the `NameAttrList` of each function that a graph node refers to in its attributes."""
    for value in node.attr.values():
        if value.HasField("func"):
            yield value.func
        elif value.HasField("list"):
            yield from value.list.func


def _rename_callees(node: Any, new_name: Callable[[str], str]) -> None:
    """Rename the functions that a graph node calls, and strip its naming and debug attributes."""
    for callee in _callees(node):
        callee.name = new_name(callee.name)
    _drop_names(node.attr)
    node.ClearField("experimental_debug_info")


def _number_the_nodes(function: FunctionDef) -> None:
    """Rename a function's arguments, nodes and results after their positions, in place."""
    signature = function.signature
    names = {each.name: f"input_{at}" for at, each in enumerate(signature.input_arg)}
    names |= {node.name: f"{node.op.lstrip('_')}_{at}" for at, node in enumerate(function.node_def)}

    def renamed(reference: str) -> str:
        """Rename a node's input: `argument`, `node:output:index` or the control input `^node`."""
        prefix = "^" if reference.startswith("^") else ""
        name, colon, rest = reference.removeprefix("^").partition(":")
        return f"{prefix}{names[name]}{colon}{rest}"

    for argument in signature.input_arg:
        argument.name = names[argument.name]
    for node in function.node_def:
        node.name = names[node.name]
        node.input[:] = map(renamed, list(node.input))
    results = [renamed(function.ret[each.name]) for each in signature.output_arg]
    effects = sorted(names[name] for name in function.control_ret.values())
    function.ret.clear()
    function.control_ret.clear()
    for at, (output, result) in enumerate(zip(signature.output_arg, results, strict=True)):
        output.name = f"output_{at}"
        function.ret[output.name] = result
    signature.control_output[:] = effects
    function.control_ret.update(zip(effects, effects, strict=True))


def name_by_content(graph: GraphDef) -> list[str]:
    """Rename each function that `graph` calls after a hash of its content, in place.

    Functions that the graph does not call are dropped from its library.

    Returns:
        The new names of the functions that the graph's top-level nodes call.
    """
    traced = {function.signature.name: function for function in graph.library.function}
    renamed: dict[str, FunctionDef] = {}

    @functools.cache
    def new_name(name: str) -> str:
        """Add a canonical copy of the traced function `name` to the library; return its name."""
        function = FunctionDef()
        function.CopyFrom(traced[name])
        for node in function.node_def:
            _rename_callees(node, new_name)
            if node.op in traced:  # A legacy call has the function's name as its op.
                node.op = new_name(node.op)
        for owner in (function, *function.arg_attr.values()):
            _drop_names(owner.attr)
        _number_the_nodes(function)
        function.signature.name = ""
        digest = hashlib.sha256(function.SerializeToString(deterministic=True)).hexdigest()
        function.signature.name = f"{NAME_PREFIX}{digest:.32}"
        renamed[function.signature.name] = function
        return str(function.signature.name)

    for node in graph.node:
        _rename_callees(node, new_name)
    graph.ClearField("library")
    graph.library.function.extend(renamed.values())
    return [callee.name for node in graph.node for callee in _callees(node)]
