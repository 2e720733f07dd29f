"""Find the terms with a bar, which give random slopes."""

import re
from typing import NamedTuple

_TOKENS = re.compile(r"""`[^`]*`|'[^']*'|"[^"]*"|\|\||[|()\[\]{}]""")
_EXAMPLE = "as in '+ (0 + x + z | animal)'"


class Bar(NamedTuple):
    slopes: str
    correlated: bool
    groups: str


def split_bars(right: str) -> tuple[str, list[Bar]]:
    """The right-hand side without them, and them."""
    rest, found, depth, opened, bar, done = "", [], 0, 0, None, 0
    for token in _TOKENS.finditer(right) if "|" in right else ():
        if token[0] in "([{":
            opened, depth = opened if depth else token.start(), depth + 1
        elif token[0] in ("|", "||") and depth == 1 and bar is None:
            is_call = re.search(r"[\w`)\]]\s*$", right[:opened]) or right[opened] != "("
            bar = None if is_call else token
        elif token[0] in ")]}" and not (depth := depth - 1) and bar:
            before, after = right[:opened].strip(), right[token.end() :].strip()
            if before[-1:] not in ("", "+") or after[:1] not in ("", "+", "-"):
                raise ValueError(f"Random slopes must be a term of their own, {_EXAMPLE}.")
            slopes, groups = right[opened + 1 : bar.start()], right[bar.end() : token.start()]
            found.append(_checked(Bar(slopes.strip(), bar[0] == "|", groups.strip())))
            rest += right[done:opened].rstrip().removesuffix("+")
            done, bar = token.end(), None
    groupings = {re.sub(r"\s", "", x.groups) for x in found}
    if len(groupings) > 1 or any("/" in _bare(x) for x in groupings):
        raise ValueError(
            "Random slopes can vary over one grouping, not several. For each combination of two "
            "columns, write (0 + x | a:b)."
        )
    rest = (rest + right[done:]).strip()
    return rest.removeprefix("+") if found else right, found


def _checked(bar: Bar) -> Bar:
    if not (bar.slopes and bar.groups):
        raise ValueError(f"A bar needs slopes on its left and groups on its right, {_EXAMPLE}.")
    if not re.search(r"(^|\+)\s*0\s*($|\+)|-\s*1\s*($|\+)", bar.slopes):
        slopes = re.sub(r"^1\s*(\+\s*|$)|\s*\+\s*1$", "", bar.slopes)
        fixed = f"(0 + {slopes} {'|' if bar.correlated else '||'} {bar.groups})"
        raise ValueError(
            "A random intercept cancels within each stratum, so it cannot be estimated and does no "
            f"harm. {f'For the slopes alone, write {fixed}' if slopes else 'Leave it out'}."
        )
    return bar


def _bare(text: str) -> str:
    return re.sub(r"`[^`]*`|\(.*\)", "", text)
