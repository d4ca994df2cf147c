"""The lower bound on the rows that must be dropped, added or rewritten to move a linear fit.

- `certificate` derives the bound and computes it. Read it first.
- `subset_fit` holds the fits and the coordinates in which the bound is stated.
- `subset_leverage` bounds the joint leverage of any k rows.
- `region` finds the worst row that the attacker may write.
- `tuning` optimises the bound's free parameters.
- `proof` applies the bound to each query of an audit.
"""

from iclaudit.audit.families.linear.rows.proof import RowsProof

__all__ = ["RowsProof"]
