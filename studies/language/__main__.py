"""Successive LoRA updates of a chat model: shipped whole, scaled by the gate, or repaired first."""

import json
import time
from dataclasses import asdict, dataclass
from pathlib import Path

import click
import numpy as np

import caba
from studies._study import COLOURS, Table, note, study
from studies.language import data

BUDGET, MARGIN, SEED = 0.05, 0.15, 0
ARMS = ("ungated", "scaled", "repaired")
TASKS = "banking,home,work"


@dataclass
class Stream:
    """The data, and a folder that keeps each finished update, so that an interrupted study goes on."""

    base: str
    chat: Path
    tasks: list[data.Task]
    sizes: data.Sizes
    work: Path

    def __post_init__(self):
        self.anchors, self.rehearsal, self.unseen = data.conversations(self.chat, self.sizes)
        self._accuracy = {}

    def model(self, adapter: Path | None = None):
        from studies.language.stock import Model

        return Model(self.base, adapter)

    def candidate(self, index: int) -> Path:
        """The last candidate, fine-tuned on this task alone. Every arm is offered the same ones."""
        task, names = self.tasks[index], [task.name for task in self.tasks]
        folder = data.trained_already(self.chat, task.name, names) or self.work / f"candidate-{index}"
        if not (folder / "adapter_config.json").exists():
            note(f"Training the candidate for {task.name}")
            self.model(self.candidate(index - 1) if index else None).fine_tune(task.train, folder, SEED)
        return folder

    def arm(self, name: str) -> list[dict]:
        updates, serving = [], None
        for index, task in enumerate(self.tasks):
            kept = self.work / f"{name}-{index}.json"
            if not kept.exists():
                note(f"{name}: {task.name}")
                decision = (
                    self._ship_whole(index, serving) if name == "ungated" else self._propose(name, index)
                )
                kept.write_text(json.dumps(decision | self._measure(index, serving, decision["serving"])))
            updates.append(json.loads(kept.read_text()))
            serving = updates[-1].pop("serving")
        return updates

    def _held(self, index: int) -> list[dict]:
        return [*self.anchors, *(record for task in self.tasks[:index] for record in task.anchors)]

    def _ship_whole(self, index: int, serving: str | None) -> dict:
        candidate = self.candidate(index)
        worst = caba.drift(serving or self.base, candidate, self._held(index)).worst_kl
        return {"verdict": "none", "step": 1.0, "worst_kl": worst, "seconds": None, "serving": str(candidate)}

    def _propose(self, arm: str, index: int) -> dict:
        root, key, task = self.work / arm, self.work / "key.pem", self.tasks[index]
        if not root.exists():
            root.mkdir()
            # The default grid's least step, 0.05, fits no plain candidate.
            grid = 0.05 if arm == "repaired" else 0.01
            contract = f"[retention]\nbudget = {BUDGET}\ngrid = {grid}\n[utility]\nmargin = {MARGIN}\n"
            (root / "caba.toml").write_text(contract)
            caba.Store.init(self.base, root, key=key).add_anchors(self.anchors, group="chat")
        store = caba.Store(root, key=key)
        learnt = [earlier for earlier in self.tasks[:index] if earlier.name in store.state().protected]
        rehearsal = [*self.rehearsal, *(r for own in learnt for r in own.train[: self.sizes.rehearsed])]
        repair = {"repair": True, "task": task.train, "rehearsal": rehearsal} if arm == "repaired" else {}
        examples = [record for own in (*learnt, task) for record in own.evidence[index]]
        candidate, start = self.candidate(index), time.perf_counter()
        outcome = store.propose(candidate, utility=examples, new_task=task.name, **repair)
        seconds = time.perf_counter() - start if repair else None
        note(" ".join([*outcome.notes, outcome.reason]))
        serving = self.work / f"{arm}-v{outcome.version}"
        if outcome:
            store.export(serving)
            store.add_anchors(task.anchors, group=task.name)
        decision = {name: getattr(outcome, name) for name in ("verdict", "step", "worst_kl")}
        return decision | {"seconds": seconds, "serving": str(serving) if outcome.version else None}

    def _measure(self, index: int, before: str | None, after: str | None) -> dict:
        """Test accuracy on each task so far, and the update's drift on old inputs that nothing has seen."""
        model, tasks = self.model(after), self.tasks[: index + 1]
        for task in tasks:
            if (after, task.name) not in self._accuracy:
                self._accuracy[after, task.name] = model.accuracy(task.test)
        unseen = [*self.unseen, *(record for task in tasks[:-1] for record in task.test[: self.sizes.unseen])]
        drift = np.zeros(1) if before == after else self.model(before).drift(model, unseen)
        return {
            "task": tasks[-1].name,
            "accuracy": {task.name: self._accuracy[after, task.name] for task in tasks},
            "unseen_over_budget": 100 * float(np.mean(drift > BUDGET)),
            "unseen_worst_kl": float(drift.max()),
        }


def run(
    base: str, chat: Path, clinc: Path, names: list[str], sizes: data.Sizes, work: Path, arms=ARMS
) -> dict:
    """Each arm's updates."""
    settings = {"model": base, "tasks": names, "budget": BUDGET, "margin": MARGIN, "sizes": asdict(sizes)}
    record = work / "settings.json"
    if (
        work.exists()
        and any(work.iterdir())
        and not (record.exists() and json.loads(record.read_text()) == settings)
    ):
        raise caba.InputError(f"{work}: it holds something other than this study. Give another --work.")
    stream = Stream(base, chat, data.tasks(clinc, chat, names, sizes, SEED), sizes, work)
    work.mkdir(parents=True, exist_ok=True)
    record.write_text(json.dumps(settings))
    return {"settings": settings, "arms": {name: stream.arm(name) for name in arms}}


def tables(result):
    names, rows = result["settings"]["tasks"], []
    for arm, updates in result["arms"].items():
        for own in updates:
            drift = [f"{own['step']:g}", f"{own['worst_kl']:.3g}", f"{own['unseen_over_budget']:.0f}"]
            skills = [f"{own['accuracy'][name]:.1f}" if name in own["accuracy"] else None for name in names]
            minutes = own["seconds"] and f"{own['seconds'] / 60:.1f}"
            rows.append(
                [arm, own["task"], own["verdict"], *drift, f"{own['unseen_worst_kl']:.3g}", *skills, minutes]
            )
    drifts = ["Step", "Worst KL", "Unseen over budget, %", "Unseen worst KL"]
    yield Table(
        "Each update's drift from the model before it, and the serving model's test accuracy after it, in %.",
        ["Arm", "Update", "Verdict", *drifts, *names, "Minutes"],
        rows,
        labels=3,
    )


def draw(result, figure):
    names, (skill, drift) = result["settings"]["tasks"], figure.subplots(1, 2)
    places = np.arange(len(names))
    for n, (arm, updates) in enumerate(result["arms"].items()):
        bars = {"x": places + 0.27 * (n - 1), "width": 0.25, "color": COLOURS[n]}
        skill.bar_label(
            skill.bar(height=list(updates[-1]["accuracy"].values()), label=arm, **bars), fmt="%.0f"
        )
        drift.bar(height=[own["worst_kl"] for own in updates], **bars)
    drift.axhline(
        result["settings"]["budget"], color="black", linestyle="--", linewidth=1, label="the budget"
    )
    skill.set(title="Test accuracy after the last update, %", xticks=places, xticklabels=names, ylim=(0, 105))
    drift.set(
        title="Worst anchor KL at each update's step, nats", xticks=places, xticklabels=names, yscale="log"
    )
    figure.legend(loc="outside lower center", ncols=4)


_FOLDER = click.Path(exists=True, file_okay=False, path_type=Path)


@study("language", tables=tables, draw=draw)
@click.option("--chat", required=True, type=_FOLDER, help="A folder with anchors.jsonl and rehearsal.jsonl.")
@click.option("--clinc", required=True, type=_FOLDER, help="CLINC150's data_full.json and domains.json.")
@click.option("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="The model to update.")
@click.option("--tasks", default=TASKS, help="CLINC150's domains, in the order to learn them.")
@click.option("--arm", "arms", multiple=True, type=click.Choice(ARMS), default=ARMS, help="Run only these.")
@click.option(
    "--work",
    type=click.Path(path_type=Path),
    default="build/studies/language",
    help="Keeps the models and each finished update. Remove it to start again.",
)
def main(chat, clinc, model, tasks, arms, work):
    """Teach a chat model one task after another, under both keys."""
    return run(model, chat, clinc, tasks.split(","), data.Sizes(), work, arms)


if __name__ == "__main__":
    main()
