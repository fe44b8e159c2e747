"""Print pip constraints that pin each dependency to the lowest version that pyproject.toml allows."""

import re
import tomllib
from pathlib import Path

project = tomllib.loads(Path("pyproject.toml").read_text())["project"]
for requirements in (project["dependencies"], *project["optional-dependencies"].values()):
    for requirement in requirements:
        bound = re.match(r"([\w.-]+)(?:\[.*\])?>=([\w.]+)", requirement)
        if bound:
            print(f"{bound[1]}=={bound[2]}")
