"""Turns YAML into plain values, as people mean them and within limits."""

import re
from collections.abc import Iterator
from types import NoneType, UnionType
from typing import Annotated, Any, Union, get_args, get_origin

import yaml

from conduit_hpc.planning.job import JobError
from conduit_hpc.units import readable_size

MOST_BYTES = 4 << 20
MOST_DEPTH = 64
MOST_VALUES = 200_000  # with every alias written out
CHARACTERS_A_VALUE = 100  # Longer text counts as several, and no number is longer.

_ODD_SPACE = "there is a no-break space or the like, where a plain one belongs"

Keys = tuple[Any, ...]
_FLAG_OR_TEXT = bool | str

# PyYAML's wheels have libyaml, which is ten times as fast and takes a tab for a space after a key.
_Base: Any = getattr(yaml, "CSafeLoader", yaml.SafeLoader)


class _Loader(_Base):
    """Under YAML 1.1's own rules `3e-4` is text, `010` is 8 and `1:30` is 90."""

    yaml_implicit_resolvers = {  # noqa: RUF012 (PyYAML's own way to configure a loader)
        first: [(tag, pattern) for tag, pattern in resolvers if tag.endswith((":null", ":merge", ":bool"))]
        for first, resolvers in yaml.SafeLoader.yaml_implicit_resolvers.items()
    }

    def construct_number(self, node: yaml.ScalarNode) -> int | float:
        if len(node.value) > CHARACTERS_A_VALUE:
            raise _fault(node, f"a number has at most {CHARACTERS_A_VALUE} digits")
        text = node.value.replace("_", "").lower()
        if re.fullmatch(r"[-+]?\d+", text):
            return int(text)
        if "x" in text:
            return int(text, 16)
        number = float(text.replace(".inf", "inf").replace(".nan", "nan"))
        # `1e6` is a count more often than not, and an int serves wherever a float does.
        return int(number) if "e" in text and number.is_integer() and 1 <= abs(number) < 2**63 else number

    def value_of(self, node: yaml.Node, kind: Any) -> Any:
        """Where `kind` asks for text, `007`, `1.10` and `on` stay as typed. Nor is `on` ever a number."""
        if isinstance(node, yaml.MappingNode) and node.tag == self.DEFAULT_MAPPING_TAG:
            self.flatten_mapping(node)
            pairs = ((self._key(key, kind), value) for key, value in node.value)
            return {key: self.value_of(value, kind_within(kind, key)) for key, value in pairs}
        if isinstance(node, yaml.SequenceNode) and node.tag == self.DEFAULT_SEQUENCE_TAG:
            inner = kind_within(kind, 0)
            return [self.value_of(item, inner) for item in node.value]
        is_numeric_text = kind in (str, _FLAG_OR_TEXT) and node.tag == "!number"
        if is_numeric_text or (kind in (str, int, float) and _is_flag(node)):
            return node.value
        try:
            return self.construct_object(node, deep=True)
        except (ValueError, LookupError, AttributeError):
            raise _fault(node, "the value does not go with its tag") from None

    def _key(self, node: yaml.Node, kind: Any) -> Any:
        if not isinstance(node, yaml.ScalarNode):
            raise _fault(node, "a list or a mapping is unhashable, so it cannot be a key")
        return node.value if kind is not Any or _is_flag(node) else self.value_of(node, Any)


_DIGITS = r"\d+(?:_\d+)*"
_NUMBER = rf"[-+]?(?:(?:{_DIGITS}(?:\.(?:{_DIGITS})?)?|\.{_DIGITS})(?:e[-+]?\d+)?|0x[\da-f]+|\.inf|\.nan)$"
_Loader.add_implicit_resolver("!number", re.compile(_NUMBER, re.IGNORECASE), list("-+.0123456789"))
_Loader.add_constructor("!number", _Loader.construct_number)


def _is_flag(node: yaml.Node) -> bool:
    return node.tag.endswith(":bool")


def _fault(place: Any, problem: str) -> yaml.MarkedYAMLError:
    return yaml.MarkedYAMLError(problem=problem, problem_mark=place.start_mark)


def kind_within(kind: Any, *keys: Any) -> Any:
    """The type that a model, dict or list asks for under these keys, or Any."""
    for key in keys:
        if kind is Any:
            break
        if key in (fields := getattr(kind, "model_fields", {})):
            kind = fields[key].annotation
        else:
            kind = get_args(kind)[-1] if get_origin(kind) in (dict, list, tuple) else Any
        while kind != _FLAG_OR_TEXT and (origin := get_origin(kind)) in (Annotated, Union, UnionType):
            first, *rest = get_args(kind)
            kind = first if origin is Annotated or rest == [NoneType] else Any
    return kind


class _Survey:
    """Goes through the text before anything is built from it, for limits and for slips that YAML allows."""

    def __init__(self, text: str) -> None:
        self._events: Iterator[Any] = yaml.parse(text, _Loader)
        self._anchors: dict[str, tuple[int, int]] = {}  # the values and the levels of each
        self._values = 0

    def run(self, keys: Keys) -> None:
        for event in self._events:
            if isinstance(event, yaml.NodeEvent):
                self._visit(event, keys)

    def _visit(self, event: Any, keys: Keys) -> int:
        """Returns the levels below this value."""
        before, values, levels = self._values, 1, 0
        if isinstance(event, yaml.ScalarEvent):
            values += len(event.value) // CHARACTERS_A_VALUE
            if not event.style and event.value != event.value.strip():
                raise _fault(event, _ODD_SPACE)
        elif isinstance(event, yaml.AliasEvent):
            if event.anchor not in self._anchors:
                raise _fault(event, f"undefined alias: no value before it has the anchor &{event.anchor:.40}")
            values, levels = self._anchors[event.anchor]
        self._values += values
        if self._values > MOST_VALUES:
            raise _fault(event, f"there are over {MOST_VALUES:,} values, with the aliases written out")
        if len(keys) + levels > MOST_DEPTH:
            raise _fault(event, f"'{keys[0]!s:.40}' is nested over {MOST_DEPTH} deep")
        if isinstance(event, yaml.SequenceStartEvent):
            below = (self._visit(item, (*keys, index)) for index, item in enumerate(self._members()))
            levels = 1 + max(below, default=-1)
        elif isinstance(event, yaml.MappingStartEvent):
            levels = 1 + max(self._visit_pairs(keys, event.flow_style), default=-1)
        if event.anchor:
            self._anchors[event.anchor] = self._values - before, levels
        return levels

    def _members(self) -> Iterator[Any]:
        while not isinstance(event := next(self._events), yaml.CollectionEndEvent):
            yield event

    def _visit_pairs(self, keys: Keys, in_braces: bool | None) -> Iterator[int]:
        lines: dict[str, int] = {}
        for key in self._members():
            name, line = getattr(key, "value", None), key.start_mark.line + 1
            inner = (*keys, name)
            yield self._visit(key, inner)
            yield self._visit(value := next(self._events), inner)
            if name in (None, "<<"):
                continue
            # `{lr:3e-4}` is one key to YAML, and `{steps: 1,000}` is two.
            if in_braces and getattr(value, "value", None) == "" and not (key.style or value.style):
                if re.search("[:=].", name):
                    raise _fault(key, f"'{name:.40}' needs a colon and a space between its key and its value")
                if re.fullmatch(r"\d{3}", name):
                    raise _fault(key, "a comma ends a value: write a number as 1_000")
            if name in lines:
                raise _fault(key, f"the key '{name:.40}' is repeated, on lines {lines[name]} and {line}")
            lines[name] = line


def parse(text: str, source: str, kind: Any, keys: Keys = ()) -> Any:
    """A whole file's value, or with `keys` an override's."""
    try:
        _Survey(text).run(keys)
        node = (loader := _Loader(text)).get_single_node()
        return node and loader.value_of(node, kind_within(kind, *keys))
    except yaml.MarkedYAMLError as error:
        problem = ", ".join(filter(None, [error.context, error.problem]))
        if keys or not error.problem_mark:
            raise JobError(f"{source}: {problem:.200}") from None
        lines = text.splitlines()[: error.problem_mark.line + 1]
        if isinstance(error, yaml.scanner.ScannerError):
            if re.match(r" *\t", lines[-1]):
                problem = "indent with spaces, not tabs"
            elif any(":\xa0" in line for line in lines[-2:]):  # YAML may notice only on the next line.
                lines, problem = lines if ":\xa0" in lines[-1] else lines[:-1], _ODD_SPACE
        shown = lines[-1].strip(" ")[:60]
        raise JobError(f"{source}, line {len(lines)}: {problem:.200}, in {shown!r}") from None
    except (yaml.YAMLError, UnicodeError):
        raise JobError(f"{source}: it has a character that is not text") from None


def read(path: Any, source: str, kind: Any) -> Any:
    try:
        with open(path, "rb") as file:
            content = file.read(MOST_BYTES + 1)
    except OSError as error:
        raise JobError(f"cannot read {source}: {error.strerror}") from None
    if len(content) > MOST_BYTES:
        raise JobError(f"{source}: a settings file has at most {readable_size(MOST_BYTES)}")
    try:
        text = yaml.reader.Reader(content).buffer
    except yaml.reader.ReaderError as error:
        line = content.count(b"\n", 0, error.position) + 1
        raise JobError(f"{source}, line {line}: this is not UTF-8 text, so save it as that") from None
    return parse(text.strip("\ufeff\0"), source, kind)
