"""The layout, the public names, and the signatures that users see."""

import ast
import inspect
import typing

import pytest

import jclogit
from tests.oracles import ROOT, infert, same, study

# Imports point down this list. Folders on one line do not import each other.
LAYERS = [
    "__init__ __main__",
    "research",
    "cli designs exact penalized screening",
    "fitting pooling",
    "options result",
    "report",
    "inference",
    "estimation",
    "functional",
    "solvers",
    "likelihood",
    "tiles",
    "formula",
    "data",
    "kernels",
    "aliases caching checks errors settings streams",
]
DEPTH = {place: depth for depth, line in enumerate(LAYERS) for place in line.split()}
FILES = sorted((ROOT / "jclogit").rglob("*.py"))


def place_of(path):
    return path.relative_to(ROOT / "jclogit").parts[0].removesuffix(".py")


def nodes(path):
    """All but those that only the type checker sees."""
    waiting = [ast.parse(path.read_text())]
    while waiting:
        node = waiting.pop()
        if not (isinstance(node, ast.If) and ast.unparse(node.test) == "TYPE_CHECKING"):
            yield node
            waiting += ast.iter_child_nodes(node)


def imports(path):
    for node in nodes(path):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            yield from (f"{node.module}.{alias.name}" for alias in node.names)


def test_imports_point_down():
    found = {
        (place_of(path), name.split(".")[1])
        for path in FILES
        for name in imports(path)
        if name.startswith("jclogit.")
    }
    assert ("estimation", "solvers") in found
    assert not {(a, b) for a, b in found if a != b and DEPTH[a] >= DEPTH[b]}


def test_only_formulas_import_formulaic():
    users = {place_of(path) for path in FILES if any("formulaic" in x for x in imports(path))}
    assert users == {"formula"}


def test_solvers_know_only_objectives():
    used = {name for path in FILES if place_of(path) == "solvers" for name in imports(path)}
    below = {".".join(x.split(".")[1:3]) for x in used if x.startswith("jclogit.")}
    shared = ("solvers", *LAYERS[-1].split())
    assert {x for x in below if not x.startswith(shared)} == {"likelihood.objective"}


def test_nothing_above_the_likelihood_looks_inside_the_tiles():
    hidden = {"_launcher", "_slots", "gather", "kernel", "members", "resident"}
    for path in FILES:
        if DEPTH[place_of(path)] < DEPTH["likelihood"] and place_of(path) != "functional":
            assert not hidden & {x.attr for x in nodes(path) if isinstance(x, ast.Attribute)}, path


def test_every_returned_type_is_exported():
    public = [getattr(jclogit, name) for name in jclogit.__all__]
    public += [getattr(jclogit.exact, name) for name in jclogit.exact.__all__]
    members = [x for c in public if isinstance(c, type) for n, x in vars(c).items() if n[0] != "_"]
    functions = [getattr(x, "fget", x) for x in public + members]
    returned = [
        typing.get_type_hints(x).get("return") for x in filter(inspect.isfunction, functions)
    ]
    returned += [part for kind in returned for part in typing.get_args(kind)]
    ours = {x for x in returned if isinstance(x, type) and x.__module__.startswith("jclogit")}
    assert len(ours) > 12 and all(getattr(jclogit, kind.__name__) is kind for kind in ours)


def test_clogit_has_every_option_of_fit():
    arrays, formula = (inspect.signature(f).parameters for f in (jclogit.fit, jclogit.clogit))
    options = [name for name, x in arrays.items() if x.kind is x.KEYWORD_ONLY]
    options = [x for x in options if x not in ("random", "groups", "correlated")]  # these are terms
    assert [formula[name].default for name in options] == [arrays[name].default for name in options]


@pytest.mark.parametrize(
    ("function", "option", "advice"),
    [
        ("clogit", "weights", "Did you mean freq_weights or sampling_weights"),
        ("fit", "maxiter", "Did you mean max_iter"),
        ("penalized_path", "l1ratio", "Did you mean l1_ratio"),
        ("screen", "q", "It has exposures, y"),
    ],
)
def test_an_unknown_option_names_the_nearest(function, option, advice):
    with pytest.raises(TypeError, match=rf"^{function}\(\) has no option '{option}'. {advice}"):
        getattr(jclogit, function)(*study(), **{option: 1})


def test_a_context_takes_a_formulas_names_through_a_wrapper():
    def wrapper(function, formula, **options):
        return function(formula, infert(), **options)

    formula = "case ~ over(induced, level) + strata(stratum)"
    context = {"over": lambda x, level: x > level, "level": 0}
    expected = jclogit.clogit("case ~ I(induced > 0) + strata(stratum)", infert())
    same(wrapper(jclogit.clogit, formula, context=context), expected)
    path = wrapper(jclogit.penalized_path, formula, context=context, alphas=[1e-9])
    assert path.params.iloc[0, 0] == pytest.approx(expected.params.iloc[0], abs=1e-4)
    screen = wrapper(jclogit.screen, formula, context=context)
    assert screen.statistics.iloc[0] == pytest.approx(expected.score_test().statistic)
    with pytest.raises(ValueError, match="pass it in context="):
        wrapper(jclogit.clogit, formula)
