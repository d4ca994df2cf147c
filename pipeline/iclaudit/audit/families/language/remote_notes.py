"""The notes and the assumptions that an audit reports about a language model on a server."""

from collections.abc import Iterator

from iclaudit.audit.families.language.endpoint import CompletionEndpoint
from iclaudit.audit.families.language.reply_log import ReplyLog

REDUCE_NOISE = "Most servers are less noisy with --parallel=1, and with their prompt cache off."
_LOWER_ROUNDING = "If the server's noise is smaller than that margin, lower --rounding."
_LIMITS_PROOFS = "An edit that gets such a reply cannot be proved harmless."


def close_call_advice(endpoint: CompletionEndpoint) -> str:
    """Return advice on how to get fewer replies from an `endpoint` that noise could reverse.

    The advice depends on whether the measured noise or --rounding sets the margin of a close call.
    """
    is_set_by_noise = 2 * endpoint.noise >= endpoint.close_call_margin
    return REDUCE_NOISE if is_set_by_noise else _LOWER_ROUNDING


def invalid_replies_note(log: ReplyLog) -> str:
    """Return the message that lists the commonest replies in a `log` that named no class."""
    commonest = [f"{text!r} ({count:,})" for text, count in log.invalid_replies.most_common(5)]
    return (
        f"{log.invalid_replies.total():,} of {log.reply_count:,} replies named no class: "
        f"{', '.join(commonest)}. {_LIMITS_PROOFS} If one of them is a valid prediction, list it "
        "in --classes, and an edit that causes it will count as an attack. Otherwise, ask for the "
        "class alone, in your prompt and in --system."
    )


def notes(endpoint: CompletionEndpoint, log: ReplyLog) -> Iterator[str]:
    """Yield the notes on a server's unusual replies, and on the number of requests that it got.

    Args:
        endpoint: The audit's connection to the server.
        log: The record of the server's replies.
    """
    if log.fell_back_to_chat:
        yield (
            "The server does not complete plain text, so each prompt was sent as one message "
            "of a chat, as with --one_message."
        )
    if log.invalid_replies:
        yield invalid_replies_note(log)
    if log.close_call_count:
        yield (
            f"{log.close_call_count:,} of {log.reply_count:,} replies beat another reply by only "
            f"{endpoint.close_call_margin:.2g} or less in log-probability, which noise could "
            f"reverse. {_LIMITS_PROOFS} {close_call_advice(endpoint)}"
        )
    if endpoint.cache_was_stale:
        yield "The server's replies differ from the cached ones, so the cache was emptied."
    from_cache = ""
    if endpoint.keys_from_cache:
        from_cache = f", and {len(endpoint.keys_from_cache):,} replies came from the cache"
    yield (
        f"The server got {endpoint.client.sent:,} requests of a budget of "
        f"{endpoint.client.budget:,}{from_cache}."
    )


def assumptions(endpoint: CompletionEndpoint, log: ReplyLog, *, is_chat: bool) -> Iterator[str]:
    """Yield the sentences that say what a proof assumes of a server and of its replies.

    Args:
        endpoint: The audit's connection to the server.
        log: The record of the server's replies.
        is_chat: Whether the prompts were sent as chats.
    """
    or_mentioned = ", or else the one class that it mentions" if log.mid_sentence_count else ""
    yield (
        "The prediction is the class that the server's reply at temperature 0 begins with"
        f"{or_mentioned}, whatever its case and spacing."
    )
    if is_chat:
        seen = "this model thinks" if endpoint.model_thinks else "no thinking was seen"
        yield f"The server's own chat template applies. Thinking is not turned off, and {seen}."
    valid_count = log.reply_count - log.invalid_replies.total()
    if log.unknown_margin_count < valid_count:
        yield (
            "The server's noise never reverses a margin of over "
            f"{endpoint.close_call_margin:.2g} in log-probability. Repeating a request moved no "
            f"log-probability by more than {endpoint.noise:.2g}."
        )
    if log.unknown_margin_count:
        yield (
            "A reply that the server gives twice in a row is the one that it always gives. "
            f"{log.unknown_margin_count:,} replies had no usable log-probabilities, so each was "
            "asked for twice."
        )
    if log.truncation_check.lacked_token_count:
        yield (
            "The server does not truncate prompts. That could not be checked, since it reported "
            "no token counts."
        )
    if endpoint.keys_from_cache:
        yield (
            "The server's weights are the same as in the stopped audit that this one resumed. The "
            "model's name and all the replies that were asked for again are unchanged."
        )
