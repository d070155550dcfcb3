"""Write docs/operator-list.md from the converters and the installed onnx: python tools/operator_table.py"""

import itertools
import textwrap
from collections import defaultdict
from pathlib import Path

import onnx

from planish.errors import UnsupportedError
from planish.frontends.onnx.library import Library, schema_of
from planish.frontends.onnx.operators import host
from planish.frontends.onnx.registry import CONVERTERS, Converter

PAGE = Path(__file__).parent.parent / "docs" / "operator-list.md"
MARK = "<!-- tools/operator_table.py writes everything below this line. -->\n"
TORCH_MARK = "<!-- tools/operator_table.py writes this list. -->\n"
OLDEST_OPSET = 7


def support(domain: str, name: str, opset: int) -> tuple[str, str] | None:
    """How an operator is served, and the attributes that are refused. None where it does not exist."""
    node, library = onnx.NodeProto(op_type=name, domain=domain), Library(onnx.ModelProto())
    opsets = {"": onnx.defs.onnx_opset_version(), domain: opset}
    schema, meaning = schema_of(node, opsets), library.find(node, opsets)
    if (schema is None and onnx.defs.has(name, domain)) or (schema and schema.deprecated):
        return None
    if isinstance(meaning, Converter):
        refused = sorted(set(schema.attributes if schema else ()) - set(meaning.attributes))
        where = "host" if meaning.function.__module__ == host.__name__ else "native"
        return f"converter, {where}", ", ".join(f"`{attribute}`" for attribute in refused)
    try:
        library.refuse_unsupported([node], opsets)
    except UnsupportedError:
        return ("**not supported**", "") if schema else None
    return "function body", ""


def tables() -> str:
    names, newest = defaultdict(set), defaultdict(lambda: 1)
    for schema in onnx.defs.get_all_schemas_with_history():
        names[schema.domain].add(schema.name)
        newest[schema.domain] = max(newest[schema.domain], schema.since_version)
    for domain, name in CONVERTERS:
        names[domain].add(name)
    lines = ["", f"The tables were made with onnx {onnx.__version__}."]
    for domain in sorted(names):
        lines += ["", f"## {domain or 'ai.onnx'}", "", "| operator | opsets | served by | refused attributes |"]
        lines.append("|---|---|---|---|")
        opsets = range(1 if domain else OLDEST_OPSET, newest[domain] + 1)
        for name in sorted(names[domain]):
            for found, run in itertools.groupby(opsets, lambda opset, key=(domain, name): support(*key, opset)):
                first, *rest = run
                if found:
                    lines.append(f"| {name} | {f'{first} to {rest[-1]}' if rest else first} | {' | '.join(found)} |")
    return "\n".join(lines) + "\n"


def torch_list() -> str:
    from planish.frontends.torch.operators import CONVERTERS

    names = sorted(
        {name.removeprefix("aten::").partition(".")[0] for name in CONVERTERS}, key=lambda n: (n.strip("_"), n)
    )
    return textwrap.fill(", ".join(f"`{name}`" for name in names) + ".", 120) + "\n\n"


if __name__ == "__main__":
    prose = PAGE.read_text().partition(TORCH_MARK)[0]
    PAGE.write_text(prose + TORCH_MARK + torch_list() + MARK + tables())
