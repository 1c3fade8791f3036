"""YAML 1.2 for calibrations, settings and rigs, with bounded time and memory."""

import io
import re
from typing import Any

from ruamel.yaml import YAML
from ruamel.yaml.error import MarkedYAMLError, YAMLError
from ruamel.yaml.nodes import MappingNode, Node, SequenceNode

from endo_nav.io.files import decode_text
from endo_nav.runtime.errors import InputError

_MAX_SIZE_KB = 64
_MAX_NODE_COUNT = 20_000
_MAX_DEPTH = 16
_MAX_NUMBER_LENGTH = 64
# Characters that word processors and web pages substitute, and that YAML would take literally.
_TYPOGRAPHIC_CHARACTERS = str.maketrans(
    {"\N{NO-BREAK SPACE}": " ", "\N{MINUS SIGN}": "-", "\N{ZERO WIDTH SPACE}": "", "\ufeff": ""}
)


def _validate_tree(root: Node) -> None:
    """Limit the depth and the size after alias expansion, before any value is constructed."""
    stack: list[tuple[Node, str, int]] = [(root, "", 0)]
    node_count = 0
    while stack:
        node, field, depth = stack.pop()
        location = f"line {node.start_mark.line + 1}: '{field[:60]}'"
        if depth > _MAX_DEPTH:
            raise InputError(f"{location} contains itself, or has over {_MAX_DEPTH} levels")
        if node_count > _MAX_NODE_COUNT:
            raise InputError(f"{location} expands to over {_MAX_NODE_COUNT} values")
        if isinstance(node, MappingNode):
            node_count += len(node.value)
            for key, value in node.value:
                name = key.value if isinstance(key.value, str) else field
                stack += [(child, field or name, depth + 1) for child in (key, value)]
        elif isinstance(node, SequenceNode):
            node_count += len(node.value)
            stack += [(child, field, depth + 1) for child in node.value]
        elif str(node.tag).endswith((":int", ":float")) and len(node.value) > _MAX_NUMBER_LENGTH:
            raise InputError(f"{location} holds a number of over {_MAX_NUMBER_LENGTH} digits")


def _normalize_text(text: str) -> str:
    text = re.sub(r"\r*\n|\r", "\n", text.translate(_TYPOGRAPHIC_CHARACTERS))
    # OpenCV's directive is not YAML, and a YAML 1.1 directive would make `1e-3` a string.
    text = re.sub(r"(?m)^%YAML[: ].*", "", text)
    # YAML forbids tabs in indentation, and ruamel.yaml also after a colon or at a line's end.
    tab_size = min(map(len, re.findall(r"(?m)^ +(?=\w)", text)), default=2)
    tabs = r"(?m)^[ \t]+|(?<=[:,])\t+|\t[ \t]{0,80}(?=#|$)"
    return re.sub(tabs, lambda match: match[0].expandtabs(min(tab_size, 8)), text)


def parse_mapping(content: bytes) -> dict[str, Any]:
    """Parse one mapping. A repeated key is an error, and an empty file is an empty mapping."""
    if len(content) > _MAX_SIZE_KB * 1024:
        raise InputError(f"it is over the limit of {_MAX_SIZE_KB} kB for a YAML file")
    original_text = decode_text(content)
    text = _normalize_text(original_text)
    yaml = YAML(typ="safe", pure=True)
    documents = []
    try:
        for node in list(yaml.compose_all(text)):
            _validate_tree(node)
            if (document := yaml.constructor.construct_document(node)) is not None:
                documents.append(document)
    except MarkedYAMLError as error:
        mark = error.problem_mark or error.context_mark
        problem = " ".join(str(error.problem).split())[:120]
        if re.search(r"(?m)^ *\t", original_text):
            problem += "; indent with spaces only, not tabs"
        raise InputError(f"line {mark.line + 1} is not valid YAML: {problem}") from error
    except RecursionError as error:
        raise InputError(f"it has over {_MAX_DEPTH} levels") from error
    except (YAMLError, ValueError, TypeError, LookupError, AssertionError, OverflowError) as error:
        raise InputError(f"it is not valid YAML: {' '.join(str(error).split())[:120]}") from error
    if len(documents) > 1 or not all(isinstance(document, dict) for document in documents):
        raise InputError("expected one YAML document of 'name: value' lines")
    return {str(key): value for document in documents for key, value in document.items()}


def dump_mapping(fields: dict[str, Any]) -> str:
    """Return `fields` as YAML, in their own order."""
    writer = YAML(typ="safe", pure=True)
    writer.sort_base_mapping_type_on_output = False  # type: ignore[assignment]
    writer.width = 200
    text = io.StringIO()
    writer.dump(fields, text)
    return text.getvalue()
