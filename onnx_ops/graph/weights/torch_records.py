"""What `torch.onnx.export(dynamo=True)` records about the origin of each initializer."""

import re

import onnx_ir as ir

_SIGNATURE = "pkg.torch.export.ExportedProgram.graph_signature"
_KIND = "pkg.torch.export.graph_signature.InputSpec.kind"
_FOLDED_FROM = "pkg.onnxscript.optimizer.folded_from"


def origins(graph: ir.Graph) -> dict[str, set[str]]:
    """For each initializer on record, the kinds that it was made from: PARAMETER, BUFFER, ...

    One that was computed from literals alone has an empty set.
    """
    signature = re.findall(r": (\w+) target='([^'\n]*)'", graph.metadata_props.get(_SIGNATURE, ""))
    kinds = {target: kind for kind, target in signature}
    found = {}
    for name, value in graph.initializers.items():
        if _KIND in value.metadata_props:
            found[name] = {value.metadata_props[_KIND]}
        elif kinds and _FOLDED_FROM in value.metadata_props:
            sources = re.findall(r"'([^']*)'", value.metadata_props[_FOLDED_FROM])
            found[name] = {kinds[source] for source in sources if source in kinds}
    return found
