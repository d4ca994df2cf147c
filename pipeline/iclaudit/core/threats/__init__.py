"""The threats, by the name that `--kind` gives them."""

from iclaudit.core.threat import Threat
from iclaudit.core.threats.add import Add
from iclaudit.core.threats.change import ChangeBoth, ChangeFeatures, ChangeLabels
from iclaudit.core.threats.drop import Drop

THREATS: dict[str, type[Threat]] = {
    "label": ChangeLabels,
    "feature": ChangeFeatures,
    "joint": ChangeBoth,
    "drop": Drop,
    "add": Add,
}
