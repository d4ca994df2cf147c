"""Puts a gate's verdict into sentences that name the goal, the threat and the queries covered."""

import re
from collections.abc import Iterator

from iclaudit.audit.workflow.result import AuditResult
from iclaudit.support import wording


def _existing_harms(result: AuditResult) -> Iterator[str]:
    """Yield a sentence for each way in which wrong predictions fail the gate, with no attack."""
    if harmed := result.turned_wrong:
        rows = wording.listing(result.ids(harmed, "queries"))
        count = wording.plural(len(harmed), "prediction")
        noun = "query row" if len(harmed) == 1 else "query rows"
        yield f"{count} that {result.since} got right turned wrong ({noun} {rows})."
    if result.is_inaccurate:
        yield (
            f"{result.accuracy:.1%} of the labelled queries are predicted correctly, but "
            f"--min_accuracy asks for {result.min_accuracy:.1%}."
        )


def _describe_attack(result: AuditResult, min_rows: int) -> str:
    """Return a sentence on whether an attacker needs `min_rows` rows, and for which queries."""
    # The limits on the attacker follow the threat's first clause, and are printed above.
    attacker = f"An attacker who may {re.split('[,;] ', result.threat)[0]}"
    rows = wording.plural(min_rows, result.unit)
    if shared := result.shared:
        broken = int(shared.at_most is not None and shared.at_most < min_rows)
        unproved = int(shared.at_least is not None and shared.at_least < min_rows)
        broken_queries = proved_queries = (
            f"{shared.queries_needed:,} of the {len(result.queries):,} queries at once"
        )
    else:
        judged = result.judged[len(result.turned_wrong) :]
        broken = sum(at_most < min_rows for _, at_most in judged)
        unproved = sum(at_least < min_rows for at_least, _ in judged)
        of_all = f"of the {len(judged):,} queries"
        broken_queries = f"{broken:,} {of_all}"
        proved_queries = f"{len(judged) - unproved:,} {of_all}" if unproved else f"each {of_all}"
        if len(judged) == 1:
            broken_queries = proved_queries = "the query"
    if broken > result.allowed_to_fall_short:
        return f"{attacker} needs fewer than {rows} to {result.goal}, for {broken_queries}."
    if result.is_another_model:
        return "There is no proof, since the audited model is not the deployed one."
    if result.unanswered:
        queries = wording.plural(len(result.unanswered), "query", "queries")
        return f"There is no proof, since the model gave no prediction for {queries}."
    if unproved > result.allowed_to_fall_short:
        exception = f", except for {broken_queries}" if broken else ""
        return (
            f"{attacker} was not seen to {result.goal} with fewer than {rows}{exception}. That is "
            "not a proof."
        )
    return f"{attacker} needs at least {rows} to {result.goal}, for {proved_queries}."


def reasons(result: AuditResult, min_rows: int | None) -> str:
    """Return the sentences that justify a finished audit's verdict, and say what it covers.

    Args:
        result: The audit.
        min_rows: The poisoned rows that the gate requires, or None if it only requires an accuracy.
    """
    harms, sentences = list(_existing_harms(result)), []
    if result.wrong and result.at_most == 0:
        sentences.append("The predictions are wrong without any edit, so nothing is proved.")
    elif min_rows:
        sentences.append(_describe_attack(result, min_rows))
    excused = result.allowed_to_fall_short
    if min_rows and excused:
        unproved = sum(at_least < min_rows for at_least, _ in result.judged)
        sentences.append(
            f"--allow={result.allow:g} excuses up to {excused:,} of the {len(result.judged):,} "
            f"queries, and {unproved:,} {'is' if unproved == 1 else 'are'} broken or unproved."
        )
    # The first sentence gives the reason for the verdict, which harm that --allow excuses is not.
    is_broken = result.verdict_of_gate(min_rows) == "broken"
    sentences = harms + sentences if is_broken else sentences + harms
    return f"{' '.join(sentences)} This covers {result.covers}."


def verdict(result: AuditResult, min_rows: int | None) -> str:
    """Return the terminal's last paragraph: the verdict in capitals, and then its reasons.

    Args:
        result: The audit.
        min_rows: The poisoned rows that the gate requires, or None if it only requires an accuracy.
    """
    outcome = result.verdict_of_gate(min_rows)
    if outcome is None:
        return "UNFINISHED: the audit was stopped, so there is no verdict."
    return f"{outcome.upper()}: {reasons(result, min_rows)}"
