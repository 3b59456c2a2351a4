from pathlib import Path

from gateway.api import crds


def test_the_files_are_current():
    folder = Path(__file__).parents[2] / "crds"
    assert {path.name: path.read_text() for path in folder.iterdir()} == crds.files(), "run `make crds`"


def test_every_field_has_a_description():
    def undescribed(schema, path):
        for name, child in schema.get("items", schema).get("properties", {}).items():
            if "description" not in child and name not in ("apiVersion", "kind", "metadata"):
                yield f"{path}.{name}"
            yield from undescribed(child, f"{path}.{name}")

    for resource in crds.RESOURCES:
        schema = crds.definition(resource)["spec"]["versions"][0]["schema"]["openAPIV3Schema"]
        assert list(undescribed(schema, resource.KIND.name)) == []
