"""A gate's verdict in words. It names the goal, the threat and the queries that it is about."""

import re
from collections.abc import Iterator

from iclaudit.audit.workflow.result import AuditResult
from iclaudit.support import wording


def _harms(result: AuditResult) -> Iterator[str]:
    """Yields the sentences on what counts against the gate without any further attack."""
    if harmed := result.turned_wrong:
        rows = wording.listing(result.ids(harmed, "queries"))
        count = wording.plural(len(harmed), "answer")
        yield f"{count} that {result.since} got right turned wrong (query rows {rows})."
    if result.is_inaccurate:
        yield (
            f"{result.accuracy:.1%} of the labelled queries are answered correctly, and "
            f"--min_accuracy asks for {result.min_accuracy:.1%}."
        )


def _attack(result: AuditResult, min_rows: int) -> str:
    """Returns the sentence on what an attacker needs, as the table is now."""
    # The limits on the attacker follow the threat's first clause, and are printed above.
    attacker = f"An attacker who may {re.split('[,;] ', result.threat)[0]}"
    rows = wording.plural(min_rows, result.unit)
    if shared := result.shared:
        found = int(shared.at_most is not None and shared.at_most < min_rows)
        short = int(shared.at_least is not None and shared.at_least < min_rows)
        broken = proved = (
            f"{shared.queries_needed:,} of the {len(result.queries):,} queries at once"
        )
    else:
        judged = result.judged[len(result.turned_wrong) :]
        found = sum(at_most < min_rows for _, at_most in judged)
        short = sum(at_least < min_rows for at_least, _ in judged)
        queries = f"of the {len(judged):,} queries"
        broken = f"{found:,} {queries}"
        proved = f"{len(judged) - short:,} {queries}" if short else f"any {queries}"
        if len(judged) == 1:
            broken = proved = "the query"
    if found > result.allowed_to_fall_short:
        return f"{attacker} needs fewer than {rows} to {result.goal}, for {broken}."
    if result.is_another_model:
        return "There is no proof, since the audited model is not the deployed one."
    if result.unanswered:
        queries = wording.plural(len(result.unanswered), "query", "queries")
        return f"There is no proof, since the model gave no answer for {queries}."
    if short > result.allowed_to_fall_short:
        but = f", except for {broken}" if found else ""
        return (
            f"{attacker} was not seen to {result.goal} with fewer than {rows}{but}. That is not a "
            "proof."
        )
    return f"{attacker} needs at least {rows} to {result.goal}, for {proved}."


def reasons(result: AuditResult, min_rows: int | None) -> str:
    """Returns the sentences that follow the word of a finished audit's verdict."""
    sentences = list(_harms(result))
    if result.wrong and result.at_most == 0:
        sentences.append("The answers are wrong without any edit, so nothing is proved.")
    elif min_rows:
        sentences.append(_attack(result, min_rows))
    if min_rows and (excused := result.allowed_to_fall_short):
        short = sum(at_least < min_rows for at_least, _ in result.judged)
        sentences.append(
            f"--allow={result.allow:g} lets {excused:,} of the {len(result.judged):,} answers fall "
            f"short, and {short:,} {'is' if short == 1 else 'are'} broken or unproved."
        )
    return f"{' '.join(sentences)} This covers {result.covers}."


def verdict(result: AuditResult, min_rows: int | None) -> str:
    """Returns the verdict as the terminal shows it."""
    if (standing := result.verdict_of_gate(min_rows)) is None:
        return "UNFINISHED: the audit was stopped, so there is no verdict."
    return f"{standing.upper()}: {reasons(result, min_rows)}"
