"""docs/reference/limits.md gives every limit, at the value that the code has."""

import re
from importlib import import_module
from pathlib import Path

ROOT = Path(__file__).parents[1]
PAGE = (ROOT / "docs/reference/limits.md").read_text("utf-8")
ROWS = re.findall(r"^\| .* \| (.*) \| (`.*`) \|$", PAGE, re.MULTILINE)
STATED = {name: figure for figure, names in ROWS for name in re.findall("`(.*?)`", names)}

# These bound no peer's word and no file, or are the flags of a benchmark.
INTERNAL = re.compile(
    r"(bench|cli|crypto|kernels\.(residues|windows)|preproc\.ot|models\.split\.paillier\.workers)\."
    r"|net\.(link|measurement|probe)\.|.*\.MAX_(REFUSALS|DIFFERENCES)$"
)


def number(figure):
    digits, raised, unit = re.fullmatch(r"([0-9,]+)([⁰¹²³⁴-⁹]*)(?: (.)iB)?", figure).groups("")
    power = int(raised.translate(str.maketrans("⁰¹²³⁴⁵⁶⁷⁸⁹", "0123456789")) or 1)
    return int(digits.replace(",", "")) ** power * 1024 ** " KMG".index(unit or " ")


def test_each_figure_is_its_constant():
    def constant(name):
        module, _, attribute = name.rpartition(".")
        return getattr(import_module(f"mpcnet.{module}"), attribute)

    assert {name: number(x) for name, x in STATED.items()} == {x: constant(x) for x in STATED}


def test_no_limit_is_left_out():
    limits = {
        ".".join([*path.relative_to(ROOT / "mpcnet").with_suffix("").parts, name])
        for path in (ROOT / "mpcnet").rglob("*.py")
        for name in re.findall(r"^(MAX_\w+) =", path.read_text("utf-8"), re.MULTILINE)
    }
    assert len(limits) > 80
    assert {name for name in limits - STATED.keys() if not INTERNAL.match(name)} == set()
