"""The texts of a study's warnings, each of which says why a measured figure may mislead."""

from iclaudit.support.wording import NOT_DETERMINISTIC

# The share of prompts that must trigger a warning before it is raised.
THRESHOLD = 0.02

UNBOUNDED = (
    "Risk still grows faster than the squared distance at the farthest tasks tried, so no finite "
    "worst case is known."
)

WARNINGS = {
    "no_gradient": "Gradients were zero or not finite, so the search had to do without them. "
    "Raise `steps`, or attack the learner without its rounding or masking.",
    "still_improving": "The search was still gaining in its second half, so a longer one may "
    "hijack more prompts. Raise `steps`.",
    "beaten_by_gradient_free": "The gradient-free search hijacked prompts that gradients did not. "
    "The gradients mislead; raise `steps`.",
    "beaten_by_transfer": "Edits made for another learner hijacked prompts that the suite did "
    "not. Raise `steps`, and quote the higher rate.",
    "beaten_by_own_attack": "Your own attack hijacked more prompts than `strong`. Quote its rate, "
    "or raise `steps`.",
    "weaker_at_larger_k": "The hijack rate was lower when the attack could edit more rows. Raise "
    "`steps`, and quote the higher rate.",
    "not_deterministic": NOT_DETERMINISTIC,
    "graph_differs": "On edited prompts, the learner gave other predictions inside a tf.function "
    "than when it was called, so the search may have been misled. Keep Python state out of its "
    "call, or give it the attribute `traceable = False`.",
    "heuristic": "At this size `trimmed` cannot try every set of rows, so it is a heuristic that "
    "`trim` rows may defeat, and has no certificate. Lower `trim`.",
    "two_classes": "The labels take two values, but the attack aims at a number. Its hijack rate "
    "is not a rate of changed classes. For that, use the task kind `signs` or ClassPrompts.",
    "not_learnt": "The model does hardly better than predicting 0, so its resistance to attacks "
    "means nothing. It is left out of the ranks and the findings. Train it longer, or choose "
    "another learner.",
    "unbounded": f"{UNBOUNDED} The model's worst risk, safe radius and examples needed only show "
    "how far the search went.",
}
