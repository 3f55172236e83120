"""Write the table in docs/reference/sections.md from bpfload/objects/section_table.py."""

from pathlib import Path

from bpfload.objects.section_table import RULES, SectionRule, spellings

PAGE = Path(__file__).parent.parent / "docs/reference/sections.md"
MARK = "<!-- scripts/generate_sections_table.py writes the rest of this page. -->\n"


def row(rule: SectionRule) -> str:
    names = ", ".join(f"`{name}`" for name in spellings(rule)) or "(perf's)"
    place = "loaded, not attached"
    if rule.place:
        place = "`" + rule.place.form.replace("|", "\\|") + "`"
        place += "" if rule.place.in_section else ", by `--attach` only"
    return f"| {names} | {rule.prog_type.name.lower()} | {place} |\n"


def page() -> str:
    head = "\n| Name | Program type | Place |\n|---|---|---|\n"
    return PAGE.read_text().partition(MARK)[0] + MARK + head + "".join(map(row, RULES))


if __name__ == "__main__":
    PAGE.write_text(page())
