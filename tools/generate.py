"""Write what is derived from the library's schemas: the builders and the reference's table.

Run `make generate` after changing a schema. A test fails while either is stale.
"""

import re
import textwrap
from pathlib import Path

import onnx

from ort_ext.schema import HINTS, SCHEMAS, Attribute, Parameter, Schema

ROOT = Path(__file__).parent.parent
TABLE = re.compile(r"(?<=<!-- generated: signatures -->\n).*?(?=<!-- end -->)", re.DOTALL)


def builder_name(schema: Schema) -> str:
    return re.sub(r"(?<!^)(?=[A-Z])", "_", schema.name).lower()


def _keyword(attribute: Attribute) -> str:
    choices = ", ".join(f'"{choice}"' for choice in attribute.choices)
    annotation = f"Literal[{choices}]" if choices else attribute.kind.replace("text", "str")
    if attribute.required:
        return f"{attribute.name}: {annotation}"
    if attribute.default is None:
        return f"{attribute.name}: {annotation} | None = None"
    return f"{attribute.name}: {annotation} = {_default(attribute)}"


def _default(attribute: Attribute) -> str:
    if attribute.kind == "choice":
        return f'"{attribute.default}"'
    return repr(float(attribute.default or 0) if attribute.kind == "float" else attribute.default)


def _kind(parameter: Parameter) -> str:
    return "Sequence[str]" if parameter.variadic else "str"


def _builder(schema: Schema) -> str:
    # InTopK's k is both an input and an attribute.
    offered = [attribute for attribute in schema.attributes if attribute.name not in HINTS]
    attributes = [attribute.name for attribute in offered]
    inputs = [f"{p.name}_input" if p.name in attributes else p.name for p in schema.inputs]
    outputs = [output.name for output in schema.outputs]
    named = list(zip(inputs, schema.inputs, strict=True))
    parameters = [
        *(f"{name}: {_kind(p)}" for name, p in named if not p.optional or p.variadic),
        *(f"{p.name}: {_kind(p)}" for p in schema.outputs),
        "*",
        *(f"{name}: str | None = None" for name, p in named if p.optional and not p.variadic),
        *map(_keyword, offered),
        "name: str | None = None",
    ]
    arguments = [
        f'"{schema.name}"',
        f"[{', '.join(inputs)}]",
        f"[{', '.join(outputs)}]",
        "name",
        *(f"{name}={name}" for name in attributes),
    ]
    doc = "\n    ".join(textwrap.wrap(schema.doc, 90))
    return (
        f"{_call('def ' + builder_name(schema), parameters, ' -> NodeProto:')}\n"
        f'    """{doc}"""\n'
        f"{_call('    return make_node', arguments, '')}\n"
    )


def _call(head: str, items: list[str], tail: str) -> str:
    line = f"{head}({', '.join(items)}){tail}"
    if len(line) <= 100:
        return line
    indent = " " * (len(head) - len(head.lstrip()))
    return "\n".join([f"{head}(", *(f"{indent}    {item}," for item in items), f"{indent}){tail}"])


def builders() -> str:
    names = "".join(f'    "{name}",\n' for name in sorted(map(builder_name, SCHEMAS.values())))
    header = (
        '"""A builder for each operator. Written by tools/generate.py from the schemas."""\n\n'
        "from collections.abc import Sequence\nfrom typing import Literal\n\n"
        "from onnx import NodeProto\n\n"
        f"from ort_ext.ops.node import make_node\n\n__all__ = [\n{names}]\n"
    )
    return "\n\n".join([header, *map(_builder, SCHEMAS.values())])


def _types(schema: Schema) -> str:
    names = ", ".join(onnx.helper.tensor_dtype_to_np_dtype(code).name for code in schema.types)
    names = names.replace("float32, float64, float16, bfloat16", "float")
    return re.sub(r"int32, .*uint64", "integer", names)


def _row(schema: Schema) -> str:
    def names(parameters: tuple[Parameter, ...]) -> str:
        return ", ".join(
            ("[{}]" if p.optional else "{}").format(p.name + "..." * p.variadic) for p in parameters
        )

    def attribute(a: Attribute) -> str:
        if a.choices:
            return f"`{a.name}`: {', '.join(a.choices)}" + " (required)" * a.required
        if a.default is None:
            return f"`{a.name}` ({'required' if a.required else 'unset'})"
        return f"`{a.name}` = {a.default}"

    signature = f"`{schema.name}({names(schema.inputs)})` → `{names(schema.outputs)}`"
    attributes = "<br>".join(attribute(x) for x in schema.attributes if x.name not in HINTS)
    return f"| {signature} | {_types(schema)} | {attributes} | {schema.doc} |\n"


def reference(page: str) -> str:
    header = "| Operator | Type of input 0 | Attributes | Meaning |\n|---|---|---|---|\n"
    return TABLE.sub(lambda _: header + "".join(map(_row, SCHEMAS.values())), page)


def generated_files() -> dict[Path, str]:
    page = ROOT / "docs" / "operators.md"
    return {
        ROOT / "ort_ext" / "ops" / "builders.py": builders(),
        page: reference(page.read_text(encoding="utf-8")),
    }


if __name__ == "__main__":
    for path, text in generated_files().items():
        path.write_text(text, encoding="utf-8")
