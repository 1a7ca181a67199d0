"""A transformers `Trainer` callback that tracks drift on development data, and gates at the end.

Anchors are queried once, after the last step. Whatever is watched during training may steer it, so that
takes separate data.
"""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from inspect import signature
from pathlib import Path
from typing import TYPE_CHECKING, Any

from caba._anchors.overlap import overlap
from caba._errors import InputError, import_extra, some
from caba._files.folders import Scratch, replacing
from caba._models.kinds import kind_of
from caba._models.settings import options as model_options
from caba._progress import silent
from caba._store.contract_file import did_you_mean
from caba._workflow.drift import drift
from caba._workflow.gate import GateResult, gate
from caba._workflow.store.api import Store
from caba._workflow.store.models import settings_for
from caba._workflow.store.outcome import Outcome

if TYPE_CHECKING:
    import torch
    import transformers
else:
    torch, transformers = (
        import_extra(name, extra="llm", purpose="The Trainer callback") for name in ("torch", "transformers")
    )

__all__ = ["GateCallback"]

_MEASURING = {"contract", "divergence", "violations", "quantile", "temperature"}


class GateCallback(transformers.TrainerCallback):  # type: ignore[misc]
    """Log how far training has drifted from the model in service, then gate what it produced.

    Making one adds it to the trainer. Models are measured as saved, on a copy, so training is the same with
    it as without. In a job of several processes, the first does all of this.

    Args:
        trainer: The trainer.
        current: The model in service, as a folder or hub name; or a `caba.Store`, to propose to.
        anchors: As `caba.gate` takes them. A store has its own.
        dev: Inputs like the anchors, and none of them, on which to track drift.
        every: The training steps between measurements. By default, an epoch.
        out: A new folder for `candidate/`, `shipped/` and `report.html`. By default `gate/` in the
            trainer's `output_dir`.
        **options: Those of `caba.gate`, or of `Store.propose`.

    Attributes:
        result: Once training has ended, what `caba.gate` or `Store.propose` returned. True on an accept.

    Raises:
        InputError: The development data holds an anchor, or an argument cannot be used.
    """

    def __init__(
        self,
        trainer: Any,
        current: str | os.PathLike[str] | Store,
        anchors: Any = None,
        *,
        dev: Any = None,
        every: int | None = None,
        out: str | os.PathLike[str] | None = None,
        **options: Any,
    ) -> None:
        faults = {
            # Training changes a live model, and PEFT wraps its base in place.
            "Give the model in service as a folder, a hub name or a caba.Store.": not isinstance(
                current, str | os.PathLike | Store
            ),
            "Give anchors with a model, and none with a store, which has its own.": (anchors is None)
            != isinstance(current, Store),
            "`every` needs `dev` data, and a whole number of steps from 1.": every is not None
            and (dev is None or every < 1),
            "The callback cannot read a model that FSDP or DeepSpeed holds. Gate the saved folder.": (
                trainer.is_fsdp_enabled or trainer.is_deepspeed_enabled
            ),
        }
        if fault := next((fault for fault, found in faults.items() if found), None):
            raise InputError(fault)
        _check_keywords(options, current)
        self.result: GateResult | Outcome | None = None
        self.out = Path(trainer.args.output_dir, "gate") if out is None else Path(out)
        self._trainer, self._current, self._every, self._options = trainer, current, every, options
        self._anchors, self._dev = (list(x) if isinstance(x, Iterator) else x for x in (anchors, dev))
        self._scratch, self._measured = Scratch(), -1
        trainer.add_callback(self)

    def on_train_begin(self, _args: Any, state: Any, _control: Any, **_: Any) -> None:
        """Find what would fail at the end now, before the hours are spent."""
        self.result, self._measured = None, -1
        if not state.is_world_process_zero:
            return
        if self.out.exists() and not (self.out.is_dir() and not any(self.out.iterdir())):
            raise InputError(f"{self.out}: it is not empty. Move it, or give the callback another `out`.")
        with _undisturbed(self._trainer.args.device):
            self._prepare()
        self._track(state)

    def on_step_end(self, _args: Any, state: Any, _control: Any, **_: Any) -> None:
        if self._every and state.global_step % self._every == 0:
            self._track(state)

    def on_epoch_end(self, _args: Any, state: Any, _control: Any, **_: Any) -> None:
        if not self._every:
            self._track(state)

    def on_train_end(self, _args: Any, state: Any, _control: Any, **_: Any) -> None:
        if not state.is_world_process_zero:
            return
        # Saved first, so that an error in the gate cannot lose the training.
        candidate = self._saved(self.out / "candidate")
        with _undisturbed(self._trainer.args.device):
            if isinstance(store := self._current, Store):
                self.result = outcome = store.propose(candidate, **self._options)
                blind = self._options.get("blind", False)
                store.report(self.out / "report.html", entry=outcome.entry, anchor_text=False, blind=blind)
                if outcome:
                    store.export(self.out / "shipped", outcome.version)
            else:
                shipped = self.out / "shipped"
                self.result = result = gate(store, candidate, self._anchors, out=shipped, **self._options)
                result.report(self.out / "report.html", anchor_text=False)
        self._log({"gate_accepted": int(bool(self.result)), "gate_step": self.result.step})

    def _prepare(self) -> None:
        names = _MEASURING | {own.name for own, how in model_options() if not how.gate_only}
        self._serving: Any = self._current
        given = self._options
        if isinstance(store := self._current, Store):
            held, terms = store.anchor_set(), store._history.written_contract().retention
            settings = settings_for(store._history, terms, given.get("device"), silent, keeping=False)
            given = vars(terms) | vars(settings)
            if self._dev is not None:
                self._serving = store.export(self._scratch.path / "serving")["path"]
        else:
            held = kind_of(self._serving).read_anchors(self._anchors)
        self._measuring = {name: given[name] for name in names & given.keys()}
        if self._dev is not None and len(held) and (found := overlap(self._dev, held)):
            raise InputError(
                f"The development data holds anchors, at {some(match.place for match in found.matches)}. "
                "Anchors must stay held out: take those rows out of it."
            )

    def _track(self, state: Any) -> None:
        if self._dev is None or not state.is_world_process_zero or self._measured == state.global_step:
            return
        self._measured = state.global_step
        with _undisturbed(self._trainer.args.device):
            candidate = self._saved(self._scratch.path / "candidate")
            found = drift(self._serving, candidate, self._dev, **self._measuring)
        self._log({f"drift_{name}": getattr(found, name) for name in ("worst_kl", "mean_kl", "flips")})

    def _saved(self, target: Path) -> Path:
        trainer = self._trainer
        with replacing(target) as folder:
            trainer.accelerator.unwrap_model(trainer.model, keep_torch_compile=False).save_pretrained(folder)
            if trainer.processing_class is not None:
                trainer.processing_class.save_pretrained(folder)
        return target

    def _log(self, figures: dict[str, float]) -> None:
        # Logging clears this flag, and the step's loss would go unlogged.
        due = self._trainer.control.should_log
        self._trainer.log(figures)
        self._trainer.control.should_log = due


def _check_keywords(options: dict[str, Any], current: object) -> None:
    verb = Store.propose if isinstance(current, Store) else gate
    known = [name for name, own in signature(verb).parameters.items() if own.kind == own.KEYWORD_ONLY]
    known += [] if isinstance(current, Store) else [own.name for own, _ in model_options()]
    if unknown := [name for name in options if name not in known]:
        raise InputError(f"{verb.__name__} has no option {unknown[0]!r}.{did_you_mean(unknown[0], known)}")


@contextmanager
def _undisturbed(device: Any) -> Iterator[None]:
    """Loading a model draws random numbers, which would change dropout and the order of the data."""
    with torch.random.fork_rng(devices=[device] if device.type == "cuda" else []):
        yield
