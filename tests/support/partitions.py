"""Asks LiteRT what its default delegate takes of a file's first graph."""

from ai_edge_litert.interpreter import Interpreter


def partitions(content):
    """How many there are, and the names of the operators that are in none."""
    interpreter = Interpreter(model_content=content, num_threads=1)
    interpreter.allocate_tensors()
    listed = interpreter._get_ops_details()
    delegates = [each for each in listed if each["op_name"] == "DELEGATE"]
    operators = [each for each in listed if each["op_name"] != "DELEGATE"]
    producers = {int(tensor): each for each in operators for tensor in each["outputs"]}
    taken = set()
    for delegate in delegates:
        border, pending = set(delegate["inputs"].tolist()), delegate["outputs"].tolist()
        while pending:
            producer = None if (tensor := pending.pop()) in border else producers.get(tensor)
            if producer and producer["index"] not in taken:
                taken.add(producer["index"])
                pending += producer["inputs"].tolist()
    return len(delegates), [each["op_name"] for each in operators if each["index"] not in taken]
