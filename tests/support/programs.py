"""Control flow and state for test models."""

import numpy as np


def loop(net, state, step, turns):
    """`state = step(body, state)`, `turns` times. A float `turns` makes the counter a float."""
    dtype = "float32" if isinstance(turns, float) else "int32"
    one = type(turns)(1)
    condition, body = net.body(), net.body()
    counter, _ = condition.input(dtype=dtype), condition.input(*state.shape)
    condition.returns(condition.op("LESS", counter, turns, dtype="bool"))
    counter, carried = body.input(dtype=dtype), body.input(*state.shape)
    body.returns(body.op("ADD", counter, one), step(body, carried))
    indices = {"condSubgraphIndex": condition.index, "bodySubgraphIndex": body.index}
    return net.call("WHILE", [one * 0, state], [counter, state], **indices)[1]


def branch(net, flag, x, if_true, if_false):
    bodies = net.body(), net.body()
    for body, build in zip(bodies, (if_true, if_false), strict=True):
        result = build(body, body.input(*x.shape))
        body.returns(result)
    return net.call(
        "IF", [flag, x], [result], thenSubgraphIndex=bodies[0].index, elseSubgraphIndex=bodies[1].index
    )[0]


def norm_in_loop_in_branch(net):
    def block(body, h):
        return body.layer_norm(body.op("ADD", h, body.dense(h, 16, 0.5)))

    flag, x = net.input(1, dtype="bool"), net.dense(net.input(2, 16), 16)
    chosen = branch(net, flag, x, lambda b, h: loop(b, h, block, turns=3), lambda b, h: b.dense(h, 16))
    return net.dense(chosen, 4)


def variable(net):
    """state = 0.9 * state + input, in a resource variable."""
    start = net.body()
    start.call("ASSIGN_VARIABLE", [_handle(start), np.zeros((1, 6))], [])
    net.call("CALL_ONCE", [], [], initSubgraphIndex=start.index)
    handle, x = _handle(net), net.input(1, 6)
    (state,) = net.call("READ_VARIABLE", [handle], [x])
    updated = net.op("ADD", net.op("MUL", state, 0.9), x)
    net.call("ASSIGN_VARIABLE", [handle, updated], [])
    return updated


def _handle(net):
    return net.op("VAR_HANDLE", shape=(), dtype="resource", container="", sharedName="state")
