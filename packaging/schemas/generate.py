#!/usr/bin/env python3
"""Generates the parsers' tables, the JSON Schemas and the reference's tables from the TOML files.

Each entry [OBJECT.KEY] of spec.toml and agent.toml has a description, and a parse or read
attribute of its own or from its type. The parser reads the keys whose default is "required"
first, and otherwise in the order of their entries.

  type          An entry of types.toml, whose attributes the key inherits.
  description   Markdown. --help shows its first sentence.
  field         The C++ member that receives the value; by default KEY. "" if `read` stores it.
  parse         A C++ function of the value's text. $NAME is the attribute NAME, or the key.
  read          Overrides `parse`: a C++ expression of the UserJson `value` and the struct `target`.
  required      The parser rejects an object without the key.
  default       The parser applies this value before it reads the input.
  default_text  Markdown that describes a default which is not a constant.
  schema        A JSON Schema, in which "@TYPE" is replaced by the schema of that type.
  minimum, maximum, maxItems, enum, examples
                Added to the schema.
  maximum_constant
                The C++ expression that must equal `maximum`, if other code has the same limit.
  value_name    The flag's argument in --help. A flag without one is a switch.
  has_flag      False for an agent setting that is only in the file.
  per_dataset   The agent setting is a member of DatasetConfig, and is also valid under "datasets".
"""

import argparse
import json
import re
import sys
import tomllib
from pathlib import Path
from string import Template
from typing import Any

DIRECTORY = Path(__file__).resolve().parent
ROOT = DIRECTORY.parents[1]
COMMAND = "packaging/schemas/generate.py"
SCHEMA_KEYWORDS = ("minimum", "maximum", "maxItems", "enum", "examples", "default")
# The objects inside a spec, and the prefix of each one's keys in the reference.
SPEC_KEY_PREFIXES = {"service": "services.*.", "step": "steps.*.", "analysis": "analysis.",
                     "max_size_change": "max_size_change."}

Setting = dict[str, Any]

TYPES = tomllib.loads((DIRECTORY / "types.toml").read_text())


def load_settings(name: str) -> dict[str, list[Setting]]:
    """Returns the settings of each object in `name`.toml, with their inherited attributes."""
    objects = tomllib.loads((DIRECTORY / f"{name}.toml").read_text())
    return {object_name: [{"key": key, "field": key, "has_flag": object_name == "agent",
                           **(TYPES[entry["type"]] if "type" in entry else {}), **entry}
                          for key, entry in entries.items()]
            for object_name, entries in objects.items()}


def describe_default(setting: Setting) -> str:
    if "default_text" in setting:
        return str(setting["default_text"])
    if "default" not in setting:
        return "required" if setting.get("required") else "none"
    if not setting["has_flag"]:
        return f"`{json.dumps(setting['default'])}`"
    return "off" if setting["default"] is False else f"`{setting['default']}`"


def is_optional(setting: Setting) -> bool:
    return describe_default(setting) != "required"


def get_flag(setting: Setting) -> str:
    return "--" + str(setting["key"]).replace("_", "-")


def strip_markdown(text: str) -> str:
    return re.sub(r"\[([^\[\]]+)\]\([^)]+\)", r"\1", text).replace("`", "")


def render_help(setting: Setting) -> str:
    summary = setting["description"].split(". ")[0].removesuffix(".")
    default = describe_default(setting)
    has_default = default not in ("required", "none", "off")
    return strip_markdown(f"{summary} (default: {default})" if has_default else summary)


def render_cpp_entry(setting: Setting) -> str:
    """Returns the initializer of a Setting, which is defined in common/base/settings.h."""
    choices = ", ".join(map(json.dumps, setting.get("enum", [])))
    template = Template(setting.get("read") or f"value.ParseWith({setting['parse']})")
    statement = template.substitute(setting, enum=choices)
    if setting["field"]:
        statement = f"target.{setting['field']} = {statement}"
    members = {"key": json.dumps(setting["key"]),
               "read": f"[](auto& target, const UserJson& value) {{ {statement}; }}"}
    if setting.get("required"):
        members["is_required"] = "true"
    if "default" in setting:
        members["default_json"] = json.dumps(json.dumps(setting["default"]))
    if setting["has_flag"]:
        members |= {"flag": json.dumps(get_flag(setting)), "help": json.dumps(render_help(setting))}
        if "value_name" in setting:
            members["value_name"] = json.dumps(setting["value_name"])
    return "{" + ", ".join(f".{name} = {value}" for name, value in members.items()) + "}"


def render_cpp_table(name: str, target: str, settings: list[Setting]) -> str:
    # --help lists the flags in this order.
    entries = "".join(f"    {render_cpp_entry(setting)},\n"
                      for setting in sorted(settings, key=is_optional))
    checks = "".join(f"static_assert({setting['maximum_constant']} == {setting['maximum']});\n"
                     for setting in settings if "maximum_constant" in setting)
    return f"constexpr Setting<{target}> {name}[] = {{\n{entries}}};\n{checks}"


def expand_types(schema: Any) -> Any:
    if isinstance(schema, dict):
        return {keyword: expand_types(value) for keyword, value in schema.items()}
    if isinstance(schema, list):
        return [expand_types(item) for item in schema]
    if isinstance(schema, str) and schema.startswith("@"):
        return expand_types(TYPES[schema[1:]]["schema"])
    return schema


def build_object_schema(settings: list[Setting]) -> dict[str, Any]:
    properties = {
        setting["key"]: {
            "description": strip_markdown(setting["description"]),
            **expand_types(setting.get("schema", {})),
            **{keyword: setting[keyword] for keyword in SCHEMA_KEYWORDS if keyword in setting}}
        for setting in settings}
    required = [setting["key"] for setting in settings if setting.get("required")]
    return {"type": "object", **({"required": required} if required else {}),
            "additionalProperties": False, "properties": properties}


def render_schema(name: str, description: str, settings: list[Setting],
                  **definitions: list[Setting]) -> str:
    schema: dict[str, Any] = {
        "$schema": "http://json-schema.org/draft-07/schema#",
        "$comment": f"Generated from {name}.toml by {COMMAND}. Do not edit.",
        "title": f"Lockstep {name}", "description": description, "allowComments": True,
        **build_object_schema(settings)}
    schema["properties"]["$schema"] = {"description": "For editors; Lockstep ignores it."}
    schema["definitions"] = {key: build_object_schema(value) for key, value in definitions.items()}
    return json.dumps(schema, indent=2) + "\n"


def replace_reference_table(page: str, name: str, heading: str, settings: list[Setting]) -> str:
    """Replaces the table that follows the comment for `name`. Required keys come first."""
    lines = [f"| {heading} | Default | Meaning |", "| --- | --- | --- |"]
    for setting in sorted(settings, key=lambda setting: (is_optional(setting), setting["key"])):
        label = setting["key"]
        if setting["has_flag"]:
            label = f"{get_flag(setting)} {setting.get('value_name', '')}".strip()
        meaning = setting["description"]
        if "maximum" in setting:
            meaning += f" The range is {setting['minimum']} to {setting['maximum']}."
        cells = (f"`{label}`", describe_default(setting), meaning)
        lines.append("| " + " | ".join(cell.replace("|", r"\|") for cell in cells) + " |")
    comment = f"<!-- Generated from {name}.toml by {COMMAND}. Do not edit this table. -->\n\n"
    before, after = page.split(comment)
    return before + comment + "\n".join(lines) + "\n\n" + after.split("\n\n", 1)[1]


def generate_files() -> dict[str, str]:
    """Returns the content of each generated file, by its path relative to ROOT."""
    spec = load_settings("spec")
    agent = load_settings("agent")
    dataset_settings = [setting for setting in agent["agent"] if setting.get("per_dataset")]
    node_settings = [setting for setting in agent["agent"] if not setting.get("per_dataset")]
    top_level_keys = ", ".join(json.dumps(setting["key"]) for setting in agent["agent"])

    reference = replace_reference_table(
        (ROOT / "docs/reference.md").read_text(), "spec", "Key",
        spec["spec"] + [{**setting, "key": prefix + setting["key"]}
                        for name, prefix in SPEC_KEY_PREFIXES.items() for setting in spec[name]])
    return {
        "common/model/spec_settings.inc":
            f"// Generated from spec.toml by {COMMAND}. Do not edit.\n"
            + render_cpp_table("kStepSettings", "CanaryStep", spec["step"])
            + render_cpp_table("kAnalysisSettings", "AnalysisSettings", spec["analysis"])
            + render_cpp_table("kSizeChangeSettings", "SizeChangeLimits", spec["max_size_change"])
            + render_cpp_table("kServiceSettings", "UnexpandedService", spec["service"])
            + render_cpp_table("kSpecSettings", "UnexpandedSpec", spec["spec"]),
        "agent/config_settings.inc":
            f"// Generated from agent.toml by {COMMAND}. Do not edit.\n"
            + f"constexpr std::array kTopLevelKeys{{{top_level_keys}}};\n"
            + render_cpp_table("kS3Settings", "S3Settings", agent["s3"])
            + render_cpp_table("kDatasetSettings", "DatasetConfig", dataset_settings)
            + render_cpp_table("kNodeSettings", "AgentConfig", node_settings),
        "packaging/schemas/spec.schema.json": render_schema(
            "spec", "A dataset and its services, for `lockstep apply`. Rules between keys, such as "
            "that calls form no cycle, are checked only by Lockstep.",
            spec["spec"], **{name: spec[name] for name in SPEC_KEY_PREFIXES}),
        "packaging/schemas/agent.schema.json": render_schema(
            "agent", "For `lockstep-agent --config`. No key is required, since a flag can give it. "
            "Rules between keys are checked by --check-config.",
            agent["agent"], dataset=dataset_settings, s3=agent["s3"]),
        "docs/reference.md": replace_reference_table(
            reference, "agent", "Flag",
            [setting for setting in agent["agent"] if setting["has_flag"]]),
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__,
                                     formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--check", action="store_true",
                        help="write nothing, and exit 1 if a generated file is stale")
    check_only = parser.parse_args().check
    stale = {path: content for path, content in generate_files().items()
             if not (ROOT / path).exists() or (ROOT / path).read_text() != content}
    if check_only and stale:
        sys.exit(f"stale generated files: {', '.join(stale)}; run {COMMAND}")
    for path, content in stale.items():
        (ROOT / path).write_text(content)


if __name__ == "__main__":
    main()
