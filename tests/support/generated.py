"""A model's schedule, and its generated code with and without fusion."""

from quantizer._formats import read_model
from quantizer._graph import entry_points
from quantizer._runtime import Executor, LiteRTBackend
from quantizer._runtime.codegen import GeneratedBackend
from quantizer._runtime.reference import ReferenceBackend
from quantizer._runtime.schedule import infer_shapes, schedule
from quantizer._runtime.schedule.calls import inline_calls


def executor_for(content, **options):
    model = read_model(content)
    return model, Executor(
        model, [GeneratedBackend(**options), ReferenceBackend(), LiteRTBackend(exact=True)]
    )


def runner(content, **options):
    model, executor = executor_for(content, **options)
    return executor.runner(entry_points(model)[0])


def schedules(content):
    """One for each region of generated code in the first subgraph, for the stored shapes."""
    model, executor = executor_for(content)
    regions = [
        inline_calls(region)
        for backend, region, _ in executor.programs[model.graphs[0]].steps
        if backend.name == "generated"
    ]
    return [
        schedule(region, infer_shapes(region, [tensor.shape for tensor in region.inputs]))
        for region in regions
    ]


def groups(content):
    """Each group's operators as one string, with the reason why it ended."""
    return [
        (" ".join(n.op for n in group.nodes), group.ended_because)
        for each in schedules(content)
        for group in each.groups
    ]
