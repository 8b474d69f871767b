"""Reads YAML into typed records. An error gives the file, the line and the nearest valid key."""

import difflib
import re
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any, TypeVar

import msgspec
import yaml
from msgspec import inspect

from fedling.errors import FedlingError

MAX_FILE_BYTES = 1_000_000
MAX_VALUES = 200_000

T = TypeVar("T")


class ConfigError(FedlingError):
    pass


def read_config(
    path: Path, kind: type[T], settings: Sequence[str] = (), never_blank: str = ""
) -> T:
    """`settings` are KEY=VALUE texts, with dotted keys, that override the file. A blank key takes
    its default, but for the one whose default would be a danger."""
    with path.open("rb") as file:
        text = file.read(MAX_FILE_BYTES + 1)
    if len(text) > MAX_FILE_BYTES:
        raise ConfigError(f"{path} is over {MAX_FILE_BYTES:,} bytes; is it the right file?")
    schema = inspect.type_info(kind)
    reader = _Reader(str(path))
    values = reader.read(text, f"{path}, line {{line}}", schema)
    is_blank = isinstance(values, dict) and values.get(never_blank, "") is None
    for setting in settings:
        key, equals, value = setting.partition("=")
        if not equals:
            raise ConfigError(f"--set {setting}: expected KEY=VALUE")
        nested = "".join(f"{' ' * i}{part}:\n" for i, part in enumerate(key.strip().split(".")))
        text = f"{nested}{' ' * len(nested)}{value}".encode(errors="replace")
        values = _merged(values, reader.read(text, f"--set {setting}", schema))
    if is_blank and not values[never_blank]:
        raise ConfigError(f"{path}: `{never_blank}` is empty; give its keys, or remove it")
    try:
        return msgspec.convert(_without_blanks(values), kind, strict=False)
    except msgspec.ValidationError as error:
        raise reader.located(error) from None


def split_function(written: str, default: str) -> tuple[str, str]:
    """FILE:FUNCTION, or a file alone."""
    file, colon, function = written.rpartition(":")
    return (file, function) if colon else (function, default)


def suggestion(word: str, valid: Iterable[str]) -> str:
    valid = list(valid)
    nearest = difflib.get_close_matches(word.lower(), valid, n=1)
    if nearest:
        return f"did you mean '{nearest[0]}'?"
    return f"valid here: {', '.join(valid[:20]) or 'none'}{', ...' * (len(valid) > 20)}"


class _Reader:
    """Walks the YAML beside the schema. The schema types each scalar, so `no` and `010` mean
    what they say."""

    def __init__(self, file: str) -> None:
        self._places = {"": file}
        self._source = file
        self._count = 0

    def read(self, text: bytes, source: str, schema: inspect.Type) -> Any:
        self._source = source
        try:
            root = yaml.compose(text, yaml.SafeLoader)
            return {} if root is None else self._value(root, [schema], "")
        except yaml.MarkedYAMLError as error:
            start = (
                f" ({error.context} from line {m.line + 1})" if (m := error.context_mark) else ""
            )
            odd_spaces = b"\t" in text or "\N{NO-BREAK SPACE}".encode() in text
            hint = "; replace the file's tabs and no-break spaces with plain ones" * odd_spaces
            raise self._error(error.problem_mark, f"{error.problem}{start}{hint}") from None
        except yaml.YAMLError:
            raise ConfigError(f"{self._places['']} is not UTF-8 text; save it as such") from None
        except RecursionError:
            raise ConfigError(f"{self._places['']} is nested too deeply") from None

    def located(self, error: msgspec.ValidationError) -> ConfigError:
        problem, _, at = str(error).partition(" - at `$")
        path = at.rstrip("`")
        problem = problem.replace("Object missing required field", "missing key")
        problem = problem.replace(" | null", "").replace("`object`", "keys").replace("`", "'")
        key = f"{path.lstrip('.')}: " if path else ""
        place = self._places.get(path, self._places[""])
        return ConfigError(f"{place}: {key}{problem[:1].lower()}{problem[1:]}")

    def _value(self, node: yaml.Node, kinds: list[inspect.Type], path: str) -> Any:
        self._count += 1
        if self._count > MAX_VALUES:
            raise self._error(node.start_mark, f"more than {MAX_VALUES:,} values")
        kinds = [m for k in kinds for m in (k.types if isinstance(k, inspect.UnionType) else [k])]
        if path:
            self._places[path] = self._place(node.start_mark)
        if isinstance(node, yaml.MappingNode):
            struct = next((k for k in kinds if isinstance(k, inspect.StructType)), None)
            return self._mapping(node, struct, path) if struct else {}
        if isinstance(node, yaml.SequenceNode):
            items = [k.item_type for k in kinds if isinstance(k, inspect.CollectionType)]
            return [self._value(n, items, f"{path}[{i}]") for i, n in enumerate(node.value)]
        return self._scalar(node, kinds, path)

    def _mapping(self, node: yaml.Node, struct: inspect.StructType, path: str) -> dict[str, Any]:
        fields = {field.encode_name: field.type for field in struct.fields}
        values: dict[str, Any] = {}
        for key_node, value_node in node.value:
            key = key_node.value if isinstance(key_node, yaml.ScalarNode) else "?"
            if key not in fields:
                hint = _home_of(key, struct) or suggestion(key, fields)
                raise self._error(key_node.start_mark, f"unknown key '{key}'; {hint}")
            if key in values:
                raise self._error(key_node.start_mark, f"'{key}' is given twice")
            values[key] = self._value(value_node, [fields[key]], f"{path}.{key}")
        return values

    def _scalar(self, node: Any, kinds: list[inspect.Type], path: str) -> Any:
        text, types = node.value, {type(kind) for kind in kinds}
        if node.tag.endswith(":null"):
            return None
        if node.style and inspect.StrType in types:
            return text
        if inspect.IntType in types and re.fullmatch(r"[-+]?\d(_?\d){0,17}", text):
            return int(text)
        if inspect.FloatType in types and re.fullmatch(
            r"[-+]?(\d+\.?\d*|\.\d+)([eE][-+]?\d+)?", text
        ):
            return float(text)
        if inspect.BoolType in types:
            return yaml.SafeLoader.bool_values.get(text.lower(), text)
        choices = [str(v) for k in kinds if isinstance(k, inspect.LiteralType) for v in k.values]
        if text.lower() in choices:
            return text.lower()
        if choices:
            hint = suggestion(text, choices + ["a whole number"] * (inspect.IntType in types))
            raise self._error(node.start_mark, f"{path[1:]} cannot be '{text}'; {hint}")
        if types & {inspect.IntType, inspect.FloatType} and inspect.StrType not in types:
            wanted = "a number such as 0.5" if inspect.FloatType in types else "a whole number"
            raise self._error(node.start_mark, f"{path[1:]} must be {wanted}, not '{text}'")
        return text

    def _place(self, mark: Any) -> str:
        return self._source.replace("{line}", str(mark.line + 1))

    def _error(self, mark: Any, problem: str) -> ConfigError:
        return ConfigError(f"{self._place(mark)}: {problem}")


def _home_of(key: str, struct: inspect.StructType) -> str:
    """Finds a key that is right but for its indentation."""
    for field in struct.fields:
        kinds = field.type.types if isinstance(field.type, inspect.UnionType) else [field.type]
        inner = (f for kind in kinds if isinstance(kind, inspect.StructType) for f in kind.fields)
        if any(other.encode_name == key for other in inner):
            return f"it belongs under '{field.encode_name}'"
    return ""


def _merged(old: Any, new: Any) -> Any:
    if isinstance(old, dict) and isinstance(new, dict):
        return old | {key: _merged(old.get(key), value) for key, value in new.items()}
    return new


def _without_blanks(value: Any) -> Any:
    """A key with no value takes its default."""
    if isinstance(value, dict):
        return {key: _without_blanks(item) for key, item in value.items() if item is not None}
    return [_without_blanks(item) for item in value] if isinstance(value, list) else value
