"""`caba.Store`. Each verb loads its own module when called, so that reading a store stays quick."""

import functools
import json
import os
from collections.abc import Callable, Collection, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal, ParamSpec, TypeVar

from caba._errors import InputError, unusable
from caba._progress import Progress, silent
from caba._store.history import History
from caba._store.state import State

if TYPE_CHECKING:
    from concurrent.futures import Executor

    from caba._anchors.sets import AnchorSet
    from caba._receipts.entries import Entry
    from caba._workflow.bounds.results import Bounds
    from caba._workflow.store.anchor_edits import Editor
    from caba._workflow.store.checking import StoreVerification
    from caba._workflow.store.outcome import Outcome

Location = str | os.PathLike[str]
Names = str | Collection[str]
_Arguments = ParamSpec("_Arguments")
_Result = TypeVar("_Result")


def _verb(method: Callable[_Arguments, _Result]) -> Callable[_Arguments, _Result]:
    """Report a full disk, or a folder that cannot be used, as the caller's to mend."""

    @functools.wraps(method)
    def reporting(*arguments: _Arguments.args, **options: _Arguments.kwargs) -> _Result:
        try:
            return method(*arguments, **options)
        except OSError as error:
            raise unusable(error) from error

    return reporting


def _path(location: Location | None) -> Path | None:
    return None if location is None else Path(location).expanduser()


def _names(names: Names) -> list[str]:
    return [names] if isinstance(names, str) else list(dict.fromkeys(names))


class Store:
    """One deployed model's history: what serves, what protects it, and a signed entry for every change.

    Every method raises `InputError` if it cannot be done as asked, and then has changed nothing unless it
    says so; and `VerificationError` if something that it reads is not what was signed.

    Args:
        root: The folder of `caba.toml`. By default the working folder, or the nearest above it that has one.
        key: A PEM file with the signing key. By default `$CABA_SIGNING_KEY`, or else the user's own.
        trust_pickle: Load models whose files can run code. Nothing in a store can turn this on.

    Example:
        >>> import caba, tempfile
        >>> folder = tempfile.mkdtemp()
        >>> head = caba.Head([[1.0], [0.0]], [0.0, 0.0])
        >>> store = caba.Store.init(head, folder, retention_only=True, key=f"{folder}/key.pem")
        >>> _ = store.add_anchors([[0.5], [1.0]])
        >>> outcome = store.propose(caba.Head([[2.0], [0.0]], [0.0, 0.0]))
        >>> outcome.verdict, outcome.step, store.status()["version"]
        ('accept', 0.75, 1)
    """

    @_verb
    def __init__(
        self, root: Location | None = None, *, key: Location | None = None, trust_pickle: bool = False
    ) -> None:
        self._history = History.open(_path(root), _path(key))
        self._history.trust_pickle = trust_pickle

    def __repr__(self) -> str:
        return f"Store({str(self.root)!r})"

    def _repr_html_(self) -> str:
        from caba._workflow.store.showing import status_card

        return status_card(self.status())

    @property
    def root(self) -> Path:
        """The folder of `caba.toml`."""
        return self._history.root

    @classmethod
    @_verb
    def init(
        cls,
        model: Any,
        root: Location = ".",
        *,
        retention_only: bool = False,
        budget: float | None = None,
        key: Location | None = None,
        database: str | None = None,
        artifacts: str | None = None,
        trust_pickle: bool = False,
    ) -> "Store":
        """Start a history with `model` as version 0. Write a commented contract, unless `root` has one.

        Args:
            model: The model in service, as `caba.gate` takes it.
            root: Where `caba.toml` and `.caba/` go.
            retention_only: Ship on the retention key alone.
            budget: The contract's budget, in nats.
            key: The signing key's file, which is made if it is missing.
            database: A PostgreSQL URL, in place of SQLite.
            artifacts: A folder or fsspec URL for models and anchors.
            trust_pickle: Load models whose files can run code.
        """
        from caba._workflow.store.pointer import init

        options: dict[str, Any] = {"budget": budget, "database": database, "artifacts": artifacts}
        options["trust_pickle"] = trust_pickle
        init(model, Path(root).absolute(), _path(key), retention_only=retention_only, **options)
        return cls(root, key=key, trust_pickle=trust_pickle)

    @_verb
    def propose(
        self,
        candidate: Any,
        *,
        utility: Any = None,
        new_task: str | None = None,
        items: int | Mapping[str, int] | None = None,
        live: bool = False,
        intends: Names = (),
        reason: str | None = None,
        trace: bool = False,
        blind: bool = False,
        distil: Any = None,
        repair: bool = False,
        task: Any = None,
        rehearsal: Any = None,
        seed: int = 0,
        time_limit: float | None = None,
        device: str | None = None,
        progress: Progress = silent,
    ) -> "Outcome":
        """Gate a candidate against the serving version, and stage the step that fits.

        With `utility`, or in a retention-only store, this also ships it. A rejection by the retention key
        costs no error. Staging opens an attempt, which stays charged unless it is accepted.

        Args:
            candidate: The updated model.
            utility: Labelled examples, on which caba scores the staged model and its comparators.
            new_task: The task that must gain. With none, this is a maintenance update.
            items: The items that you will evaluate: a number, or one for each task.
            live: Fix live episodes as the evidence, for `admit_live`.
            intends: Tags of anchors that are meant to change: exempt now, and re-pinned on acceptance.
            reason: Why they are.
            trace: Measure every step in full.
            blind: Name no anchor in the outcome, which can then go to whoever trains.
            distil: Inputs, none of them an anchor, on which to distil a mixture of too many models.
            repair: Repair the candidate against the serving version first, as `caba.repair` does.
            task: The repair's task data. None of it may be an anchor, or among the `utility` examples.
            rehearsal: Its rehearsal data, likewise.
            seed: Its seed.
            time_limit: Its limit, in seconds.
            device: Where a language model runs.
            progress: Called with a stage's name, the units done and their total.
        """
        from caba._workflow.store.propose import Options, propose

        options = Options(
            utility=utility, new_task=new_task, items=items, live=live, intends=_names(intends),
            reason=reason, trace=trace, blind=blind, distil=distil, device=device, progress=progress,
            repair=repair, task=task, rehearsal=rehearsal, seed=seed, time_limit=time_limit,
        )  # fmt: skip
        return propose(self._history, candidate, options)

    @_verb
    def admit(self, *results: Any, attempt: int | None = None) -> "Outcome":
        """Judge the staged model, once, on the evidence that its request fixed; ship it if that passes.

        Args:
            *results: A mapping from "staged" and each comparator, such as "v0", to results as
                `caba.compare` takes them. Or paths: named so, as "v0=FILE", or with a `model` column.
            attempt: The request's attempt. If another has superseded it, the results are refused.
        """
        from caba._workflow.store.admit import admit

        return admit(self._history, results, attempt)

    def admit_live(
        self,
        run: Callable[[Any, str, int], Any],
        *,
        budget: int,
        load: Callable[[Path], Any] | None = None,
        on_failure: Literal["against-candidate", "worst"] | float = "against-candidate",
        timeout: float | None = None,
        executor: "Executor | None" = None,
        parallel: int | None = None,
        promote: bool = False,
        progress: Progress = silent,
    ) -> "Outcome":
        """Judge a model staged with `live=True` on live episodes. After a defer, call again to go on.

        `load` makes a policy from a model's folder. Without it, `run` gets a `Head`, or a language model's
        folder. The other arguments are those of `caba.LiveTest` and its `run`.
        """
        from caba._workflow.store.live import admit_live

        spending = {
            "budget": budget,
            "executor": executor,
            "parallel": parallel,
            "promote": promote,
            "progress": progress,
        }
        return admit_live(self._history, run, load, {"on_failure": on_failure, "timeout": timeout}, spending)

    @_verb
    def withdraw(self, *, reason: str | None = None) -> "Entry":
        """Give up the staged model. Its attempt stays charged."""
        from caba._workflow.store.pointer import withdraw

        return withdraw(self._history, reason)

    @_verb
    def rollback(self, version: int | str | None = None, *, reason: str | None = None) -> "Entry":
        """Serve an earlier version, by default the serving one's parent. References and error stay."""
        from caba._workflow.store.pointer import rollback

        return rollback(self._history, version, reason)

    @_verb
    def override(
        self, candidate: Any = None, *, reason: str, who: str | None = None, entry: int | None = None
    ) -> "Entry":
        """Ship a model despite a key. It counts as not accepted, and promotes nothing.

        With no candidate, this ships the model of the last proposal, or of `entry`: the step that it
        staged or, if the retention key rejected it, the whole candidate.
        """
        from caba._workflow.store.pointer import override

        return override(self._history, candidate, reason=reason, who=who, proposal=entry)

    @_verb
    def export(self, out: Location, model: str | int = "serving", *, base: bool = False) -> dict[str, Any]:
        """Write a model and its receipt to a folder, replacing an earlier export in one step.

        Args:
            out: A new or empty folder, or an untouched export.
            model: "serving", "staged", a version such as "v3", "candidate-ENTRY" or "staged-ENTRY". Or
                "requested": `request.json`, and a folder for each model that it wants evaluated.
            base: If that model is an adapter, write the checkpoint under it instead.
        """
        from caba._workflow.store.export import export, export_requested

        if model == "requested" and not base:
            return export_requested(self._history, Path(out))
        return export(self._history, Path(out), model, base=base)

    @_verb
    def status(self) -> dict[str, Any]:
        """The serving `version`, `anchors`, `tasks`, error `account`, `staged` model and `warnings`."""
        from caba._workflow.store.status import status

        return status(self._history)

    def state(self) -> State:
        """What the entries add up to."""
        return self._history.head().state

    def log(self, last: int | None = None, *, kind: str | None = None) -> list["Entry"]:
        """The entries, or the last few, oldest first. Each one's signature is checked."""
        return self._history.entries(last=last, **({"kind": kind} if kind else {}))

    def show(self, entry: int | str | None = None) -> "Entry":
        """An entry: by its number, by the version that it made, such as "v3", or by default the last."""
        text = str(self._history.head().number if entry is None else entry).lower()
        if not text.removeprefix("v").isdecimal() or len(text) > 20:
            raise InputError(f"{entry!r} is neither an entry's number nor a version, such as v3.")
        return self._history.version(int(text[1:]))[1] if text[0] == "v" else self._history.entry(int(text))

    @_verb
    def details(self, entry: int) -> dict[str, Any] | None:
        """A proposal's drift, with its worst anchors' text. None for another entry, or once it is freed."""
        change, files = self._history.entry(entry).change, self._history.artifacts
        if change.kind != "proposal" or files.missing([change.details]):
            return None
        return dict(json.loads(files.read(change.details, f"The details of entry {entry}")))

    @_verb
    def report(self, out: Location | None = None, *, entry: int | None = None, **options: Any) -> str:
        """A decision, by default the latest, as a page, Markdown or JUnit XML. See `caba report`."""
        from caba._workflow.store.showing import report

        return report(self._history, self.details, entry, out, options)

    @_verb
    def verify(
        self,
        *,
        trust: Location | Sequence[Location] = (),
        checkpoint: Location | None = None,
        save_checkpoint: Location | None = None,
        recompute: bool | Sequence[int] = False,
        device: str | None = None,
        progress: Progress = silent,
    ) -> "StoreVerification":
        """Check every entry and file, and rebuild the state from the entries.

        Args:
            trust: PEM files of the keys that may sign, beside your own.
            checkpoint: An entry kept elsewhere: a saved checkpoint, or any export's receipt. Without one, a
                removed tail cannot be seen.
            save_checkpoint: Write the last entry to this file, if all is well.
            recompute: Reach every decision again, or those of these entries.
            device: Where a language model runs.
            progress: As for `propose`.
        """
        from caba._workflow.store.checking import verify_store

        return verify_store(
            self._history,
            trust=[Path(key) for key in ([trust] if isinstance(trust, str | os.PathLike) else trust)],
            checkpoint=_path(checkpoint),
            save_checkpoint=_path(save_checkpoint),
            recompute=recompute,
            device=device,
            progress=progress,
        )

    @_verb
    def opportunities(
        self,
        *results: Any,
        utility: Any = None,
        last: int | None = None,
        device: str | None = None,
        progress: Progress = silent,
    ) -> dict[str, Any]:
        """Find the valid updates that the gate missed, among all proposals or the `last` few.

        The truth comes from `utility` examples or from `results`, named as for `admit`, on items that no
        learner saw. They are no longer fresh afterwards. With neither, this lists the models to evaluate.
        """
        from caba._workflow.store.opportunities import opportunities

        return opportunities(self._history, results, utility, last, device, progress)

    @_verb
    def bounds(self, version: int | str | None = None, **options: Any) -> "Bounds":
        """What holds beyond the anchors for the update that made a version, by default the serving one.

        The options are those of `caba.bounds` that describe the inputs. A `sample` is logged, and is not
        fresh afterwards.
        """
        from caba._workflow.store.bounds import store_bounds

        return store_bounds(self._history, version, **options)

    @_verb
    def gc(self, *, keep: int | None = None, dry_run: bool = False) -> dict[str, Any]:
        """Delete the files that no entry refers to.

        With `keep`, also delete those that only the past refers to, but for the last `keep` versions. That
        is logged. What serves, is staged or is a reference always stays.
        """
        from caba._workflow.store.freeing import free

        return free(self._history, keep, dry_run=dry_run)

    @_verb
    def add_task(
        self,
        name: str,
        *,
        reference: int | str | None = None,
        pending: bool = False,
        evidence: Literal["fresh", "benchmark", "sampled"] | None = None,
        items: int | None = None,
        pool: int | None = None,
        margin: float | None = None,
        min_gain: float | None = None,
        score_range: tuple[float, float] | None = None,
        clip: float | None = None,
        lower_is_better: bool | None = None,
        metric: str | None = None,
        cluster: str | None = None,
        slice_by: str | None = None,
    ) -> "Entry":
        """Protect a task against `reference`, by default the serving version; or change a task's settings.

        A `pending` task is only described, and is protected once it is accepted as a new task. `evidence`
        is "fresh" items each time, one fixed "benchmark", or draws "sampled" from a benchmark of `pool`
        items whose scores are random. The other settings are those of `caba.compare`.
        """
        from caba._workflow.store.tasks import add_task

        settings = {
            "evidence": evidence, "items": items, "pool": pool, "margin": margin, "min_gain": min_gain,
            "score_range": score_range, "clip": clip, "lower_is_better": lower_is_better, "metric": metric,
            "cluster": cluster, "slice_by": slice_by,
        }  # fmt: skip
        return add_task(self._history, name, settings, reference=reference, pending=pending)

    @_verb
    def retire_task(self, name: str, *, reason: str | None = None) -> "Entry":
        """Stop protecting a task, and let go of its reference."""
        from caba._workflow.store.tasks import retire_task

        return retire_task(self._history, name, reason)

    def _editor(self) -> "Editor":
        from caba._workflow.store.anchor_edits import Editor

        return Editor(self._history)

    @_verb
    def add_anchors(
        self,
        anchors: Any,
        *,
        group: str | None = None,
        tag: str | None = None,
        after_update: bool = False,
        pin: bool = False,
        quantise: bool = False,
        select: Literal["reservoir", "coverage"] | None = None,
    ) -> "Entry":
        """Add a group of anchors, whose reference is the version serving when it begins to protect.

        Args:
            anchors: As `caba.gate` takes them. Any that the store already holds are left out.
            group: Its name; by default the file's.
            tag: For those that have none.
            after_update: They were split from the next update's batch, so protect only once that ships.
            pin: Safety anchors, which selection never drops.
            quantise: Hold features at one byte each. `bounds` accounts for how far that moves them.
            select: How to make room, if they exceed the contract's capacity.
        """
        return self._editor().add(
            anchors, name=group, tag=tag, after_update=after_update, pin=pin, quantise=quantise, method=select
        )

    @_verb
    def mark_anchors(
        self,
        action: Literal["quarantine", "release", "pin", "unpin"],
        names: Names = (),
        *,
        tags: Names = (),
        reason: str | None = None,
    ) -> "Entry":
        """Mark anchors, named as "group/id", by group or by tag. Those in quarantine do not protect."""
        if action not in ("quarantine", "release", "pin", "unpin"):
            raise InputError(f"The action is {action!r}. Use quarantine, release, pin or unpin.")
        return self._editor().mark(action, _names(names), _names(tags), reason)

    @_verb
    def remove_anchors(self, names: Names = (), *, tags: Names = (), reason: str | None = None) -> "Entry":
        """Remove anchors. Their content stays in the store's past until `gc(keep=...)`."""
        return self._editor().remove(_names(names), _names(tags), reason)

    @_verb
    def repin_anchors(self, groups: Names = (), *, tags: Names = (), reason: str | None = None) -> "Entry":
        """Make the serving version the reference of these groups or tags. A waiting group begins now."""
        return self._editor().repin(_names(groups), _names(tags), reason)

    @_verb
    def select_anchors(
        self,
        keep: int | None = None,
        *,
        by: Literal["reservoir", "coverage", "conflict"] = "reservoir",
        candidate: Any = None,
        device: str | None = None,
        progress: Progress = silent,
    ) -> "Entry":
        """Drop all but `keep` anchors, by default the capacity. Pinned and quarantined ones stay.

        "conflict" keeps those that `candidate` moves most; by default that is the last one proposed.
        """
        return self._editor().select(keep, by, candidate, device, progress)

    @_verb
    def anchors(self) -> list[dict[str, Any]]:
        """Every anchor's id and standing, without its content."""
        from caba._workflow.store.anchor_sets import held_anchors

        fields = ("id", "group", "tag", "reference", "quarantined", "pinned")
        members = held_anchors(self._history, self.state()).members
        return [{name: getattr(member, name) for name in fields} for member in members]

    @_verb
    def anchor_set(self, *, everything: bool = True) -> "AnchorSet":
        """The anchors' content, with ids as "group/id": all of them, or only those that protect."""
        from caba._workflow.store.anchor_sets import comparable, held_anchors

        state = self.state()
        held = comparable(held_anchors(self._history, state), state)
        return held.where(everything or member.protects for member in held.members).anchors
