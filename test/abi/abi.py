#!/usr/bin/env python3
"""Compares Weft's public headers with those of an installed UCX.

UCX_INCLUDE names the directory that holds its ucp/api/ucp.h (default /usr/include). Whatever those
headers declare must exist in ours with the same value, size, offset and type. Ours may have more.
"""
import json
import os
import re
import subprocess
import sys
import tempfile
from pathlib import Path

SKIPPED = 77
OURS = Path(__file__).resolve().parents[2] / "src"
THEIRS = Path(os.environ.get("UCX_INCLUDE", "/usr/include"))
INCLUDE = "#include <ucp/api/ucp.h>\n"

# Everything named ucp_ is compared, except the handles of the interface for GPU code, and of ucs_
# the types that UCP's declarations use.
WANTED = re.compile(
    r"ucp_(?!device_)|UCP_|UCS_(OK|INPROGRESS|ERR_|THREAD_MODE_|MEMORY_TYPE_|CONFIG_PRINT_)"
    r"|ucs_(status|status_ptr|thread_mode|memory_type|sock_addr|cpu_set|config_print_flags)_t$"
)
MACROS = """UCP_ENTITY_NAME_MAX UCP_VERSION(1,9) UCS_CPU_SETSIZE UCS_BIT(40) UCS_MASK(0) UCS_MASK(33)
    UCS_MASK(64) ucp_dt_make_contig(24) ucp_dt_make_iov()""".split() + [
    f"{macro}(UCS_STATUS_PTR({value}))"
    for macro in ("UCS_PTR_IS_ERR", "UCS_PTR_IS_PTR", "UCS_PTR_STATUS")
    for value in (0, -1, -100, -101, 4096)
] + [
    f"{macro}({value})"
    for macro in ("UCS_STATUS_IS_ERR", "UCS_IS_LINK_ERROR", "UCS_IS_ENDPOINT_ERROR")
    for value in (1, 0, -1, -39, -40, -59, -60, -89, -90)
]

# What UCX itself has changed: these end a list or count its entries, and structures gain fields.
GROWING = re.compile(
    r"UCS_MEMORY_TYPE_(LAST|UNKNOWN)$"
    r"|sizeof\(ucp_(params|mem_map_params|request_param|context_attr|ep_attr)_t\)"
)


def declarations(include):
    tree = subprocess.run(
        ["clang", "-fsyntax-only", "-Xclang", "-ast-dump=json", f"-I{include}", "-xc", "-"],
        input=INCLUDE, capture_output=True, text=True, check=True).stdout
    return json.loads(tree)["inner"]


def members(record, prefix=""):
    """Yields (path, type) of each field, with no type for an unnamed union, and then its fields."""
    nested = None
    for node in record.get("inner", []):
        if node["kind"] == "RecordDecl":
            nested = node
        elif node["kind"] == "FieldDecl":
            path = prefix + node["name"]
            yield path, None if nested else node["type"]["qualType"]
            if nested:
                yield from members(nested, path + ".")
            nested = None


def same_type(expression, spelling):
    return f"__builtin_types_compatible_p(__typeof__({expression}), {spelling})"


def questions(nodes):
    """Yields C expressions whose values together pin down the declarations."""
    bodies = {node.get("name") or node["id"]: node for node in nodes
              if node.get("completeDefinition")}
    for node in nodes:
        name = node.get("name", "")
        if node["kind"] == "EnumDecl":
            yield from (each["name"] for each in node["inner"] if WANTED.match(each.get("name", "")))
        if not WANTED.match(name):
            continue
        if node["kind"] == "EnumDecl":
            yield f"sizeof(enum {name})"
        elif node["kind"] == "FunctionDecl":
            yield same_type(name, node["type"]["qualType"])
        elif node["kind"] == "TypedefDecl":
            tag = node["inner"][0].get("inner", [{}])[0].get("decl", {})
            if node["inner"][0]["kind"] != "ElaboratedType":
                yield same_type(name, node["type"]["qualType"])
                continue
            if tag.get("name"):
                yield same_type(name, node["type"]["qualType"])
            body = bodies.get(tag.get("name") or tag["id"], {})
            if body or tag["kind"] == "EnumDecl":
                yield from (f"sizeof({name})", f"_Alignof({name})")
            for path, spelling in members(body):
                yield from (f"offsetof({name}, {path})", f"sizeof((({name} *)0)->{path})")
                if spelling:
                    yield same_type(f"(({name} *)0)->{path}", spelling)


def answers(include, expressions):
    lines = "".join(f'printf("%lld\\n", (long long)({each}));\n' for each in expressions)
    with tempfile.TemporaryDirectory() as scratch:
        subprocess.run(["cc", "-w", f"-I{include}", "-o", f"{scratch}/ask", "-xc", "-"],
                       input=f"{INCLUDE}int main(void) {{\n{lines}}}\n", text=True, check=True)
        return [int(value) for value in subprocess.check_output([f"{scratch}/ask"]).split()]


def main():
    if not (THEIRS / "ucp/api/ucp.h").exists():
        print(f"skipped: no UCX headers in {THEIRS} (install libucx-dev, or set UCX_INCLUDE)")
        return SKIPPED
    nodes = declarations(THEIRS)
    asked = ["UCP_API_MINOR", *MACROS, *questions(nodes)]
    (their_minor, *theirs), (our_minor, *ours) = answers(THEIRS, asked), answers(OURS, asked)

    differences = [
        f"{question}: UCX has {their}, Weft has {our}"
        for question, their, our in zip(asked[1:], theirs, ours, strict=True)
        if our != their and not (their_minor < our_minor and our > their and GROWING.match(question))
    ]
    functions = sum(node["kind"] == "FunctionDecl" and node["name"].startswith("ucp_")
                    for node in nodes)
    print(*differences, sep="\n")
    print(f"UCX 1.{their_minor}: {functions} functions, {len(theirs)} comparisons, "
          f"{len(differences)} differences")
    return 1 if differences or functions < 100 else 0


if __name__ == "__main__":
    sys.exit(main())
