import json
import sys
from pathlib import Path

import jaxml
from tests.saved import MODELS, answers

folder, lines = Path(sys.argv[1]), []
folder.mkdir()
for name, (fit, _) in MODELS.items():
    jaxml.save(folder / f"{name}.safetensors", model := fit())
    lines.append(f"{json.dumps(name)}: {json.dumps(answers(name, model))}")
(folder / "answers.json").write_text("{\n" + ",\n".join(lines) + "\n}\n")
