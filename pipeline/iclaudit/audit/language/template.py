"""How one row is written in a prompt."""

import dataclasses
import re
from collections.abc import Sequence
from pathlib import Path

from iclaudit.support.errors import InputError, suggest

MAX_TEMPLATE_BYTES = 100_000
_TOKEN = re.compile(r"\{\{|\}\}|\{([^{}\n]+)\}")


@dataclasses.dataclass(frozen=True)
class Template:
    """`parts` lead up to the label: text, or the position of a feature. `ending` follows it."""

    parts: tuple[str | int, ...]
    ending: str

    @classmethod
    def parse(cls, text: str | None, names: Sequence[str]) -> "Template":
        """`names` are the columns, the label last. Without a `text`, each gets a line.

        Braces around anything but a name are text, so that a template may be JSON.
        """
        if text is None:
            lines = [part for at, name in enumerate(names[:-1]) for part in (f"{name}: ", at, "\n")]
            return cls((*lines, f"{names[-1]}: "), "\n\n")
        parts: list[str | int] = []
        end = 0
        for match in _TOKEN.finditer(text):
            inner, literal = match[1], match[0] if match[1] else match[0][0]
            if inner and inner not in names and re.fullmatch(r"\w[\w -]*", inner):
                raise InputError(
                    f"The template has the place {match[0]}, but the audit has no such column. "
                    f"{suggest(inner, names)} For the braces themselves, double them."
                )
            parts += [text[end : match.start()], names.index(inner) if inner in names else literal]
            end = match.end()
        parts.append(text[end:])
        label, places = len(names) - 1, [part for part in parts if isinstance(part, int)]
        if places.count(label) != 1 or places[-1] != label or len(places) < 2:
            raise InputError(
                f"The template needs a place such as {{{names[0]}}}, and {{{names[-1]}}} once, "
                "as its last place."
            )
        cut = parts.index(label)
        return cls(tuple(parts[:cut]), "".join(map(str, parts[cut + 1 :])))

    @property
    def gap(self) -> str:
        """The space before the label. Tokenizers join it to the next word, so it goes there."""
        return " " if str(self.parts[-1]).endswith(" ") else ""


def read_template(path: Path) -> str:
    try:
        if path.stat().st_size > MAX_TEMPLATE_BYTES:
            raise InputError(f"The template {path} has more than {MAX_TEMPLATE_BYTES:,} bytes.")
        return path.read_text(encoding="utf-8-sig")
    except UnicodeDecodeError:
        raise InputError(f"The template {path} is not UTF-8 text.") from None
    except OSError as error:
        raise InputError(
            f"--template names a file, and {str(path)!r:.80} cannot be read: {error.strerror}."
        ) from None
