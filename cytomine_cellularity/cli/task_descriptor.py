"""Generates app-engine/descriptor.yml from the options: python -m cytomine_cellularity.cli.task_descriptor"""

from typing import Any

import yaml  # type: ignore[import-untyped]

from .. import __version__
from .options import FormField, Option
from .task import FORM, INPUTS, MODEL, OUTPUTS

_PROJECT = "cytomine-cellularity"
_EMAIL = "your-address@example.org"  # whoever publishes the bundle puts theirs here
_SCORE = {"id": "number", "nan_allowed": True}
# The engine takes an output whose name starts with another's for a part of that one.
_OUTPUTS = {
    "purity_percent": ("Purity (%)", "Malignant nuclei over all nuclei. NaN if there are no nuclei.", _SCORE),
    "purity_low_percent": ("Purity, at least (%)", "The lower end of the 90% interval.", _SCORE),
    "purity_high_percent": ("Purity, at most (%)", "The upper end of the 90% interval.", _SCORE),
    "cellularity_percent": ("Cellularity (%)", "The share of the area that malignant cells cover.", _SCORE),
    "verdict": ("Verdict", "Adequate, borderline or inadequate for sequencing, or not assessable.", "string"),
    "flags": ("Flags", "Every warning by name, since the remarks may be cut short.", "string"),
    "remarks": ("Remarks", "Why a score is not to be trusted, and what was analysed at which pixel size.", "string"),
    "nuclei_count": ("Nuclei", "All that were found.", "integer"),
    "malignant_count": ("Malignant nuclei", "All that were found, drawn or not.", "integer"),
    "analysed_mm2": ("Analysed area (mm²)", "Without glass around the tissue, or artefacts.", "number"),
    "model_name": ("Model", "The model that was used.", "string"),
    "advice": ("The lab's answer", "Whether the sample can go on, and why.", "string"),
    "dna": ("DNA", "What a section is expected to yield, and how many sections are needed.", "string"),
}
_REPORT = {"report_html": ("Report", "A web page. Add .html to its name after downloading it.", "file")}


def task_descriptor(variant: str = "", takes_model: bool = False, gives_report: bool = False) -> dict[str, Any]:
    """Files are for users of the API.

    The web UI can launch no task that has one among its inputs, even if that is optional and left empty. The core
    lists none of a run's outputs, and draws none, if one is a file.
    """
    version, namespace = f"{__version__}-{variant}".rstrip("-"), "cytomine_cellularity.predict"
    outlines = {
        "display_name": "Outlines",
        "description": "Of malignant nuclei up to the cap, and then of the area to dissect, as closed lines.",
        "type": "geometry",
        # The core moves shapes back to the annotation's place only for one such output.
        "dependencies": {"derived_from": "inputs/image"},
    }
    return {
        "$schema": "https://cytomine.com/schema-store/tasks/task.v0.json",
        "name": "Tumour purity and cellularity",
        "name_short": "cellularity",
        "namespace": namespace,
        "version": version,
        "description": "Finds and classifies nuclei in an H&E slide or annotation, and measures tumour purity and "
        "cellularity. For research use only.",
        "authors": [{"first_name": _PROJECT, "last_name": "project", "organization": _PROJECT, "email": _EMAIL}],
        "configuration": {
            "input_folder": str(INPUTS),
            "output_folder": str(OUTPUTS),
            "image": {"file": f"/{namespace}-{version}.tar"},
            "resources": {"ram": "4Gi", "cpus": 2, "gpus": 0, "internet": False},
        },
        "inputs": {
            option.name: _input(option, option.form) for option in [*FORM, *[MODEL] * takes_model] if option.form
        },
        "outputs": {
            name: {"display_name": title, "description": description, "type": kind}
            for name, (title, description, kind) in (_OUTPUTS | (_REPORT if gives_report else {})).items()
        }
        | {"outlines": outlines},
    }


def _input(option: Option, form: FormField) -> dict[str, Any]:
    kind = "integer" if option.type.name == "integer range" else form.type.lower()
    described = {"display_name": form.title, "description": option.help, "type": kind, "optional": not option.required}
    return described | ({"default": option.default} if isinstance(option.default, int) else {})


class _Dumper(yaml.SafeDumper):  # type: ignore[misc]
    def ignore_aliases(self, data: Any) -> bool:
        """The engine's parser would take an alias for text."""
        return True


def as_yaml(descriptor: dict[str, Any]) -> str:
    return str(yaml.dump(descriptor, Dumper=_Dumper, sort_keys=False, allow_unicode=True, width=120))


if __name__ == "__main__":
    print(as_yaml(task_descriptor()), end="")
