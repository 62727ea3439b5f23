"""The JSON Schemas agree with the real parsers, and accept every example.

The files that are generated from the tables of settings are up to date.
"""

import json
import os
import re
import subprocess
import sys
import tempfile
import unittest
from pathlib import Path

from jsonschema import Draft7Validator

from build_paths import PROGRAMS_DIR

ROOT = Path(__file__).resolve().parents[3]
SAMPLE_VALUES = [None, True, 0, 1, 1.5, "word", "two words", "0s", "1m30s", "0%",
                 "12.5%", "101%", "host:80", [], ["word"], {}]


def read_schema(name):
    schema = json.loads((ROOT / f"packaging/schemas/{name}.schema.json").read_text())
    Draft7Validator.check_schema(schema)
    return schema


def list_boundary_values(rule):
    """Returns values on both sides of each constraint in the schema fragment `rule`."""
    if isinstance(rule, list):
        return [value for subrule in rule for value in list_boundary_values(subrule)]
    values = [*rule.get("enum", []), *rule.get("examples", []),
              *list_boundary_values(rule.get("anyOf", []))]
    values += [rule[key] for key in ("default", "const") if key in rule]
    if "minimum" in rule:
        values += [rule["minimum"] - 1, rule["minimum"], rule["maximum"], rule["maximum"] + 1]
    return values


def find_documented_keys(heading, pattern):
    page = (ROOT / "docs/reference.md").read_text()
    return set(re.findall(pattern, page.split(f"\n## {heading}\n")[1].split("\n## ")[0]))


def load_examples(has_services):
    """Returns the manual's JSON blocks and here-documents, and the packaged examples."""
    texts = [path.read_text() for path in (ROOT / "packaging/examples").glob("*.json")]
    for page in (ROOT / "docs").glob("*.md"):
        blocks = re.findall(r"(?ms)^(?:```json|cat >\S+\.json <<'EOF')\n(\{.*?)^(?:```|EOF)$",
                            page.read_text())
        texts += blocks
    # The other documents are program output: a plan, a notification or routes.
    files = [document for document in map(json.loads, texts)
             if document.keys() & {"services", "service", "gateway"} and "format" not in document]
    return [document for document in files if ("services" in document) == has_services]


class GeneratedFiles(unittest.TestCase):
    def test_are_up_to_date(self):
        result = subprocess.run([sys.executable, ROOT / "packaging/schemas/generate.py", "--check"],
                                capture_output=True, text=True)
        self.assertEqual(result.returncode, 0, result.stderr)


class SchemaTests:
    def setUp(self):
        self.file = Path(self.enterContext(tempfile.TemporaryDirectory())) / "file.json"
        self.validator = Draft7Validator(self.schema)

    def run_with_file(self, content, *command):
        self.file.write_text(json.dumps(content))
        result = subprocess.run(command, capture_output=True, text=True,
                                env={"AWS_REGION": "north"})
        self.assertIn(result.returncode, (0, 2), result.stderr)
        return result.stderr

    def compare_with_parser(self, properties, *builders):
        """Each builder embeds a key in a document. Keys depend on others, so any one may parse."""
        for key, rule in {**properties, "unknown": {}}.items():
            for value in SAMPLE_VALUES + list_boundary_values(rule):
                valid = self.validator.is_valid(builders[0]({key: value}))
                parsed = any(not self.get_parse_error(build({key: value}))
                             for build in (builders if valid else builders[:1]))
                # The parsers accept a number for a string, which the schemas do not allow.
                if parsed and not valid and type(value) in (int, float):
                    valid = self.validator.is_valid(builders[0]({key: str(value)}))
                with self.subTest(key=key, value=value):
                    self.assertEqual(valid, parsed, self.get_parse_error(builders[0]({key: value}))
                                     if valid != parsed else "")

    def test_examples(self):
        files = load_examples(has_services="services" in self.schema["properties"])
        self.assertGreaterEqual(len(files), 3)
        for content in files:
            self.validator.validate(content)
            self.assertEqual(self.get_parse_error(content), "")


class Spec(SchemaTests, unittest.TestCase):
    schema = read_schema("spec")
    service = schema["definitions"]["service"]["properties"]
    step = schema["definitions"]["step"]["properties"]
    analysis = schema["definitions"]["analysis"]["properties"]
    size_change = schema["definitions"]["max_size_change"]["properties"]
    minimal = {"dataset": "index", "services": {"a": {}}}

    def get_parse_error(self, content):
        # Without node counts, `plan` also rejects a valid spec, but does not name its file.
        stderr = self.run_with_file(content, PROGRAMS_DIR / "lockstep", "plan", self.file)
        return stderr if stderr.startswith(f"lockstep: {self.file}: ") else ""

    def test_keys(self):
        keys = self.schema["properties"].keys() - {"$schema"}
        tables = (ROOT / "common/model/spec_settings.inc").read_text().split("constexpr ")[1:]
        by_prefix = {"": keys, "services.*.": self.service, "steps.*.": self.step,
                     "analysis.": self.analysis, "max_size_change.": self.size_change}
        self.assertCountEqual([set(re.findall(r'\.key = "(\w+)"', table)) for table in tables],
                              [set(names) for names in by_prefix.values()])
        self.assertEqual(find_documented_keys("The spec", r"(?m)^\| `([\w.*]+)`"),
                         {prefix + key for prefix, names in by_prefix.items() for key in names})

    def test_values(self):
        self.compare_with_parser(self.schema["properties"], lambda keys: {**self.minimal, **keys},
                                 lambda keys: {**self.minimal, "order": "queue", **keys})
        self.compare_with_parser(self.service, lambda keys: {**self.minimal, "services": {
            "b": {"calls": ["a", "word"]}, "a": keys, "word": {}}})
        self.compare_with_parser(self.step,
                                 lambda keys: {**self.minimal,
                                               "steps": [{"to": 1, "hold": "1s", **keys}]})
        self.compare_with_parser(self.analysis, lambda keys: {**self.minimal, "analysis": keys})
        self.compare_with_parser(self.size_change,
                                 lambda keys: {**self.minimal, "max_size_change": keys})


class Agent(SchemaTests, unittest.TestCase):
    schema = read_schema("agent")
    dataset = schema["definitions"]["dataset"]["properties"]
    minimal = {"dataset": "index", "service": "a"}
    node = {**minimal, "address": "host:8", "health": "true"}

    def get_parse_error(self, content):
        stderr = self.run_with_file(content, PROGRAMS_DIR / "lockstep-agent", "--check-config",
                                    "--config", self.file, "--data-dir", self.file.parent / "data")
        self.assertEqual(os.listdir(self.file.parent), [self.file.name])
        # A schema cannot check whether a file exists, or whether a variable names another one.
        pattern = "cannot read the certificates|the auth file: |TLS to ZooKeeper: |needs --zk-tls-"
        return "" if re.search(pattern, stderr) else stderr

    def test_keys(self):
        usage = subprocess.check_output([PROGRAMS_DIR / "lockstep-agent", "--help"], text=True)

        def parse_flags(text):
            return {flag.replace("-", "_") for flag in re.findall(r"(?m)^  --([a-z-]+)", text)}

        self.assertEqual(parse_flags(usage) - {"version", "config", "check_config"},
                         self.schema["properties"].keys() - {"$schema", "datasets", "s3"})
        self.assertEqual(parse_flags(usage.split("For each dataset:")[1]), set(self.dataset))

    def test_values(self):
        hook_pair = {"load": "true", "unload": "true"}
        self.compare_with_parser(self.schema["properties"], lambda keys: {**self.node, **keys},
                                 lambda keys: {**self.node, **hook_pair, **keys},
                                 lambda keys: {**self.node, "peer_address": "host:7", **keys},
                                 lambda keys: {**self.minimal, **keys},
                                 lambda keys: {**self.node, "backend": 9, **keys})
        self.compare_with_parser(self.dataset,
                                 lambda keys: {**self.node, "datasets": {"model": keys}},
                                 lambda keys: {**self.node, **hook_pair,
                                               "datasets": {"model": keys}})
        s3 = {"endpoint": "http://host", "access_key_id": "id", "secret_access_key": "key"}
        self.compare_with_parser(self.schema["definitions"]["s3"]["properties"],
                                 lambda keys: {**self.node, "s3": {**s3, **keys}})
