"""A decision as JUnit XML, for the test tab of a CI system: the verdict, each budget and each comparison.

A case fails only if it kept the update from shipping.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from xml.etree import ElementTree

from caba._errors import printable
from caba._report.story import Story
from caba._report.text import counted, nats
from caba._report.utility import claim_name
from caba._retention.rules import for_tag

_TAGS = {"reject": "failure", "defer": "failure", "fail": "failure", "open": "failure"}
_PASSES = ("accept", "pass")


@dataclass(frozen=True)
class _Case:
    group: str
    name: str
    status: str
    message: str

    @property
    def tag(self) -> str:
        return "system-out" if self.status in _PASSES else _TAGS.get(self.status, "skipped")


def junit(story: Story, stamp: str) -> str:
    """The document, with `stamp` as its first comment."""
    cases = [_Case("verdict", "the update ships", story.verdict, f"{story.headline}. {story.reason}")]
    cases += [
        _Case(case.group, case.name, "waived", f"Waived. {case.message}")
        if story.verdict == "override" and case.tag == "failure"
        else case
        for case in (*_budgets(story), *_comparisons(story))
    ]
    tags = [case.tag for case in cases]
    counts = {"tests": len(cases), "failures": tags.count("failure"), "errors": 0}
    totals = {name: str(count) for name, count in counts.items()}
    root = ElementTree.Element("testsuites", totals, name="caba")
    moment = story.created.strftime("%Y-%m-%dT%H:%M:%S")
    suite = ElementTree.SubElement(
        root, "testsuite", totals, name="caba", skipped=str(tags.count("skipped")), timestamp=moment
    )
    for case in cases:
        node = ElementTree.SubElement(suite, "testcase", classname=f"caba.{case.group}")
        node.set("name", printable(case.name))
        detail = ElementTree.SubElement(node, case.tag)
        detail.text = printable(case.message)
        if case.tag != "system-out":
            detail.set("message", detail.text)
        if case.tag == "failure":
            detail.set("type", case.status)
    ElementTree.indent(root)
    return f'<?xml version="1.0" encoding="utf-8"?>\n{stamp}\n{ElementTree.tostring(root, "unicode")}\n'


def _budgets(story: Story) -> Iterator[_Case]:
    if (gate := story.gate) is None:
        return
    if not gate.budgets:
        yield _Case("retention", "drift", "unchecked", "There were no anchors.")
    rule, where = gate.contract.rule, f"At step {gate.step:g}" if gate.step else "For the whole candidate"
    for own in gate.budgets:
        name = f"drift from {f'reference {own.reference}' if own.reference else 'the current model'}"
        message = (
            f"{where}, the {rule.figure} on {counted(own.anchors, 'anchor')} is {nats(own.score)}"
            f"{rule.budget_unit}. The budget is {own.budget:g}."
        )
        yield _Case(
            "retention", name + for_tag(own.tag), "pass" if own.admits(own.score) else "fail", message
        )


def _comparisons(story: Story) -> Iterator[_Case]:
    if story.utility is None:
        yield _Case("utility", "tasks", "not judged", f"{story.no_utility}.")
        return
    for claim in story.utility.claims:
        more = f" About {counted(claim.more_pairs, 'more pair')} would decide." if claim.more_pairs else ""
        message = (
            f"Against {story.comparator(claim)}, the difference is {claim.difference:+.4g} (from "
            f"{claim.lower:+.4g} to {claim.upper:+.4g}) on {counted(claim.pairs, 'pair')}. It must clear "
            f"{claim.threshold:g}.{more}"
        )
        # The name holds no version, so that a CI system can follow a case from run to run.
        goal = "gains" if claim.role == "new" else "is kept"
        yield _Case("utility", f"{claim_name(claim)} {goal}", claim.status, message)
