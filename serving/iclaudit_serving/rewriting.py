"""Rewrites of an exported model's graph at load time, so that it starts and answers sooner.

They set the attributes `_XlaMustCompile`, `_noinline` and `_lower_using_switch_merge`, which are
internal to TensorFlow. Its public switches, such as `tf.function(jit_compile=True)`, set the same
attributes while a function is traced, and there is none for a graph that has been saved.
"""

from collections.abc import Iterator
from typing import Any

from tensorflow.core.framework.function_pb2 import FunctionDef
from tensorflow.core.protobuf.config_pb2 import ConfigProto
from tensorflow.core.protobuf.meta_graph_pb2 import MetaGraphDef

# An export puts this in the name of each function that a server may compile with XLA.
FUNCTION_NAME = "iclaudit_compilable"
# The name of a boolean constant that, if true, routes prompts to those functions.
SWITCH_NAME = "iclaudit_compiles"
_MUST_COMPILE = "_XlaMustCompile"


def nodes(graph: MetaGraphDef) -> Iterator[Any]:
    """Yield every `NodeDef` of `graph`, including those inside its functions."""
    yield from graph.graph_def.node
    for function in graph.graph_def.library.function:
        yield from function.node_def


def _is_compiled(node: Any) -> bool:
    """Return whether `node` calls a function that must be compiled with XLA."""
    return _MUST_COMPILE in node.attr and bool(node.attr[_MUST_COMPILE].b)


def needs_xla(graph: MetaGraphDef) -> bool:
    """Return whether `graph` would fail on a server that has XLA turned off."""
    return any(map(_is_compiled, nodes(graph)))


def has_marked_functions(graph: MetaGraphDef) -> bool:
    """Return whether `graph` has functions that its export marked as worth compiling with XLA."""
    return any(FUNCTION_NAME in each.signature.name for each in graph.graph_def.library.function)


def compile_marked_functions(graph: MetaGraphDef) -> None:
    """Turn on XLA compilation, in place, for the functions of `graph` that are marked for it.

    The result is the graph that an export with the setting `xla` would have.
    """
    marked = [f for f in graph.graph_def.library.function if FUNCTION_NAME in f.signature.name]
    for node in nodes(graph):
        if "f" in node.attr and FUNCTION_NAME in node.attr["f"].func.name:
            marked.append(node)
        elif node.op == "Const" and SWITCH_NAME in node.name:
            node.attr["value"].tensor.bool_val[:] = [True]
    for function_or_call in marked:
        function_or_call.attr[_MUST_COMPILE].b = function_or_call.attr["_noinline"].b = True


def _call_directly(caller: FunctionDef, functions: dict[str, FunctionDef]) -> None:
    """Replace each uncompiled `PartitionedCall` in `caller` with a direct function call.

    A partitioned call could span devices. A direct call is a node whose op is the function's name.
    """
    renamed = {}
    for node in caller.node_def:
        if node.op.endswith("PartitionedCall") and not _is_compiled(node):
            node.op = node.attr["f"].func.name
            node.ClearField("attr")
            for index, output in enumerate(functions[node.op].signature.output_arg):
                renamed[f"{node.name}:output:{index}"] = f"{node.name}:{output.name}:0"
    # A direct call names its outputs as the function does, so their uses are renamed to match.
    for node in caller.node_def:
        node.input[:] = [renamed.get(name, name) for name in node.input]
    caller.ret.update({key: renamed.get(name, name) for key, name in caller.ret.items()})


def _functions_under_xla(graph: MetaGraphDef, functions: dict[str, FunctionDef]) -> set[str]:
    """Return the names of the XLA-compiled functions, and of all functions that they call."""
    waiting = [node.attr["f"].func.name for node in nodes(graph) if _is_compiled(node)]
    found = set()
    while waiting:
        name = waiting.pop()
        if name in functions and name not in found:
            found.add(name)
            for node in functions[name].node_def:
                for value in node.attr.values():
                    waiting += [callee.name for callee in (value.func, *value.list.func)]
    return found


def _make_loops_interruptible(graph: MetaGraphDef, functions: dict[str, FunctionDef]) -> None:
    """Add a `LoopCond` op to each uncompiled loop's condition, so that the loop can be cancelled.

    A `While` op that is not lowered to Switch and Merge ops ignores that its run has failed, unless
    its condition has a `LoopCond`.
    """
    loops = (node for node in nodes(graph) if node.op in ("While", "StatelessWhile"))
    conditions = {node.attr["cond"].func.name for node in loops}
    for name in conditions - _functions_under_xla(graph, functions):  # Compiled loops are short.
        ((output, source),) = functions[name].ret.items()
        functions[name].node_def.add(name="unless_stopped", op="LoopCond", input=[source])
        functions[name].ret[output] = "unless_stopped:output:0"


def keep_functions_whole(graph: MetaGraphDef, config: ConfigProto) -> None:
    """Turn off function inlining and graph optimisation, in `graph` and a Session's `config`.

    A Session on the CPU then prepares each function once, and only when it is first called. By
    default TensorFlow copies a function into each of its callers and optimises every copy. An
    attack calls the model from dozens of places, so that takes minutes and gigabytes.
    """
    config.graph_options.rewrite_options.disable_meta_optimizer = True
    functions = {each.signature.name: each for each in graph.graph_def.library.function}
    _make_loops_interruptible(graph, functions)
    for function in functions.values():
        function.attr["_noinline"].b = True
        _call_directly(function, functions)
    for node in nodes(graph):
        if "_lower_using_switch_merge" in node.attr:  # Lowering copies a loop's body.
            node.attr["_lower_using_switch_merge"].b = False
        if "config_proto" in node.attr:
            node.attr["config_proto"].s = config.SerializeToString()
