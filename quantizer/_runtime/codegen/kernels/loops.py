"""The one kernel of a loop itself. The launcher does its jumps."""

from quantizer._runtime import control
from quantizer._runtime.codegen.ir import I8, I32, Emitter
from quantizer._runtime.schedule import Group


def count(emit: Emitter, group: Group) -> None:
    """The loop goes on if its condition holds, and the limit allows one more iteration."""
    node = group.nodes[0]
    holds, counter = emit.tensor(node.input(0)).load().compare("ne", 0), emit.tensor(node.input(1))
    iterations, fault = counter.load() + holds.to(I32, unsigned=True), emit.fault()
    counter.store(iterations)
    with emit.when(iterations.compare("gt", control.MAX_ITERATIONS)):
        fault.store(emit.constant(I8, 1))
    emit.tensor(node.output).store(
        (holds & iterations.compare("le", control.MAX_ITERATIONS)).to(I8, unsigned=True)
    )
