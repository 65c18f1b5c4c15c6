"""Builds the manual as a site in build/site, with command and API references made from the source."""

import html
import os
import re
import shutil
import subprocess
import sys
from collections.abc import Iterator
from importlib import import_module
from itertools import groupby
from pathlib import Path
from typing import Any, Literal, get_args, get_origin

import yaml
from pydantic import BaseModel

from seatrial.cli import VERBS, init, parsing, single, verbs
from seatrial.commands.options import Options, TableOptions
from seatrial.commands.registry import BUILT_IN, Entry

ROOT = Path(__file__).resolve().parents[2]
LINK = re.compile(r"\[([^\]\n]*)\]\((?!https?:|#)([^)#]+)(#[^)]*)?\)")
FROM_ROOT = {"index.md": "README.md", "CHANGELOG.md": "CHANGELOG.md"}
METHODS = {name: list(entries) for name, entries in groupby(BUILT_IN, lambda entry: entry.name.split()[0])}
VERB_ARGUMENTS = {
    "check": verbs.CheckArguments,
    "init": init.InitArguments,
    "demo": verbs.DemoArguments,
    "report": verbs.ReportArguments,
}


def main() -> None:
    config = yaml.safe_load(Path(__file__).with_name("config.yml").read_text(encoding="utf-8"))
    sources = {path.relative_to(ROOT / "docs").as_posix(): path for path in (ROOT / "docs").rglob("*.md")}
    sources |= {name: ROOT / source for name, source in FROM_ROOT.items()}
    pages = {name: [relinked(name, source)] for name, source in sources.items()}
    pages["commands/index.md"] = list(shared_page())
    pages |= {f"commands/{name}.md": list(command_page(name, entries)) for name, entries in METHODS.items()}
    pages |= {f"api/{module}.md": list(api_page(module)) for module in config["extra"]["api"]}
    commands = [
        {"The suite, and shared flags": "commands/index.md"},
        *({name: f"commands/{name}.md"} for name in METHODS),
    ]
    modules = [{module: f"api/{module}.md"} for module in sorted(config["extra"]["api"])]
    config["nav"][-1:-1] = [{"Commands": commands}, {"API": modules}]
    if unlisted := set(pages) - set(re.findall(r"[\w./-]+\.md", str(config["nav"]))):
        sys.exit(f"Add {', '.join(sorted(unlisted))} to the nav of scripts/site/config.yml.")

    folder = ROOT / "build" / config["docs_dir"]
    shutil.rmtree(folder, ignore_errors=True)
    shutil.copytree(ROOT / "docs", folder)
    shutil.copy(Path(__file__).with_name("site.css"), folder)
    for name, parts in pages.items():
        (folder / name).parent.mkdir(exist_ok=True)
        (folder / name).write_text("\n\n".join(parts), encoding="utf-8")
    (written := ROOT / "build" / "mkdocs.yml").write_text(yaml.safe_dump(config), encoding="utf-8")
    sys.exit(subprocess.call([sys.executable, "-m", "zensical", "build", "--clean", "--strict", "-f", written]))


def relinked(name: str, source: Path) -> str:
    """The pages link as the repository is laid out. A link to a file that the site lacks becomes its path."""
    in_site = {original: page for page, original in FROM_ROOT.items()}

    def moved(link: re.Match[str]) -> str:
        target = Path(os.path.relpath(source.parent / link[2], ROOT)).as_posix()
        if not (target.startswith("docs/") or target in in_site):
            return link[1] if target.rsplit("/")[-1] in link[1] else f"{link[1]} (`{target}`)"
        target = in_site.get(target, target.removeprefix("docs/"))
        return f"[{link[1]}]({os.path.relpath(target, Path(name).parent)}{link[3] or ''})"

    return LINK.sub(moved, source.read_text(encoding="utf-8"))


def shared_page() -> Iterator[str]:
    yield "# The suite, and shared flags"
    for verb, arguments in VERB_ARGUMENTS.items():
        yield from (f"## seatrial {verb}", VERBS[verb], flags(arguments, "Arguments", "Options"))
    yield from ("## Every command", flags(Options, "Every command"), flags(single.Presentation, "Options"))
    yield from ("## Reading tables", flags(TableOptions, "Reading tables"))


def command_page(method: str, entries: list[Entry]) -> Iterator[str]:
    manual = "judges.md" if method == "judge" else f"methods/{method}.md"
    yield f"# {method}"
    yield f"See [the method's page](../{manual}) for examples. In a suite, `--batch-size` is the key `batch_size`."
    for entry in entries:
        command = entry.load()
        yield from (f"## seatrial {entry.name}", f"**{entry.question}** {text(command.options.__doc__)}")
        yield flags(command.options, "Arguments", "Options")
        tables = " and [those that read tables](index.md#reading-tables)" * issubclass(command.options, TableOptions)
        yield f"It also takes [the flags of every command](index.md#every-command){tables}."
        for title, parts in (("Metric", command.metrics), ("Table", command.tables), ("Artifact", command.artifacts)):
            if parts:
                yield table((title, "Meaning"), [(f"`{name}`", text(about)) for name, about in parts.items()])


def flags(model: type[BaseModel], *groups: str) -> str:
    model.model_rebuild()
    # A command's own options come before those that it inherits.
    own_first = [name for base in model.__mro__ for name in vars(base).get("__annotations__", ())]
    fields = sorted(
        zip(model.model_fields, parsing.fields_of(model).items(), strict=True),
        key=lambda each: own_first.index(each[0]),
    )
    rows = []
    for group in groups:
        for _, (key, field) in fields:
            if parsing.group_of(key, field, model) != group:
                continue
            flag = key.upper() if group == "Arguments" else parsing.flag_of(key, field)
            names = [flag, f"--no-{flag[2:]}"] if parsing.is_negatable(field) else [flag]
            kinds = (field.annotation, *get_args(field.annotation))
            choices = ", ".join(f"`{each}`" for kind in kinds if get_origin(kind) is Literal for each in get_args(kind))
            default = "required" if field.is_required() else field.get_default(call_default_factory=True)
            default = "" if default is False or default in (None, [], (), {}) else text(str(default))
            meaning = text(field.description) + f" One of {choices}." * bool(choices)
            rows.append(("<br>".join(f"<nobr>`{name}`</nobr>" for name in names), default, meaning))
    return table(("Option", "Default", "Meaning"), rows)


def api_page(name: str) -> Iterator[str]:
    module = import_module(name)
    yield from (f"# {name}", (module.__doc__ or "").partition(">>>")[0])
    for export in sorted(module.__all__, key=lambda export: not export[0].islower()):  # Functions first.
        if not export.startswith("_"):
            yield f"::: {name}.{export}\n    options:\n      heading: {export}\n      toc_label: {export}"


def text(words: str | None) -> str:
    return html.escape(" ".join((words or "").split()), quote=False).replace("|", "&#124;").replace("[", "&#91;")


def table(header: tuple[str, ...], rows: list[Any]) -> str:
    return "\n".join(f"| {' | '.join(row)} |" for row in [header, ["---"] * len(header), *rows])


if __name__ == "__main__":
    main()
