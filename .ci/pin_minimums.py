"""Print `name==version` for each `name>=version` in pyproject.toml: the pip constraints of `make test-floor`."""

import re
import tomllib
from pathlib import Path

project_file = tomllib.loads((Path(__file__).parents[1] / "pyproject.toml").read_text())
requirements = [*project_file["build-system"]["requires"], *project_file["project"]["dependencies"]]
for extra_requirements in project_file["project"]["optional-dependencies"].values():
    requirements += extra_requirements

for requirement in requirements:
    specifier = requirement.partition(";")[0]
    if minimum := re.match(r"([\w.-]+).*>=\s*([\w.]+)", specifier):
        print(f"{minimum[1]}=={minimum[2]}")
