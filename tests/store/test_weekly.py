"""The weekly job of docs/store.md, as a shell runs it."""

import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

import caba
from tests.store import world
from tests.store.world import head

PAGE = (Path(__file__).parents[2] / "docs" / "store.md").read_text(encoding="utf-8")
EVALUATE = f"""#!{sys.executable}
import json, sys
from pathlib import Path
import numpy as np

folder, request = Path(sys.argv[1]), json.loads(Path(sys.argv[2]).read_text())
weight, truth = np.load(folder / "model.npz")["weight"], np.array({world.TRUTH.tolist()})
print("task,item,score")
for task in request["models"][folder.name]["tasks"]:
    rows = np.random.default_rng(request["attempt"]).normal(size=(request["tasks"][task]["items"], 8))
    rows *= (task == "old") == (np.arange(8) < 4)
    for n, right in enumerate((rows @ weight.T).argmax(1) == (rows @ truth.T).argmax(1)):
        print(task, f"{{request['attempt']}}-{{n}}", int(right), sep=",")
"""


@pytest.mark.skipif(not shutil.which("bash"), reason="the script needs bash")
def test_four_weeks():
    (script,) = re.findall(r"```bash\n(.*?)```", PAGE, re.DOTALL)
    for name, text in {"weekly.sh": script, "evaluate": EVALUATE}.items():
        Path(name).write_text(text)
        Path(name).chmod(0o755)
    store = caba.Store.init(head())
    store.add_anchors(world.anchors())
    store.add_task("old")
    for name, model in {"week1": head(skill=1), "week2": head(drift=50), "week4": head(skill=2)}.items():
        world.saved(model, f"{name}.npz")

    path = {"PATH": os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"]])}
    serving = []
    for command, status in re.findall(r"^\$ (.*?) +# exits (\d)", PAGE, re.MULTILINE):
        if "--intends" in command:
            store.add_anchors(world.rows("new", 20, 2), group="policy", tag="refund-policy")
        run = subprocess.run(command, shell=True, env=os.environ | path, capture_output=True, text=True)
        assert run.returncode == int(status), run.stdout + run.stderr
        serving.append(caba.verify("serving").receipt["predicate"]["change"]["version"]["number"])
    assert serving == [1, 1, 1, 0, 2]
    assert store.show("v2").change.gate.step == 1
    assert store.state().groups["policy"].repinned == {"refund-policy": 2}
    assert [demand.comparator for demand in store.show("v2").change.request.demands] == [0, 1]
    assert "ACCEPT: v2 ships" in Path("decision.md").read_text(encoding="utf-8")
    assert store.verify(checkpoint="checkpoint.json").checkpoint == store.status()["entries"] - 1
