"""Have each entry of the reference stand alone, with all its arguments; and mend its links.

In the source, a docstring may say "The other arguments and the errors are those of :class:`X`".
Here that sentence gives way to X's own words.
"""

import dataclasses
import inspect
import re
import sys
from collections.abc import Callable

from docutils import nodes
from sphinx import addnodes
from sphinx.application import Sphinx
from sphinx.ext.napoleon import GoogleDocstring
from sphinx.pycode import ModuleAnalyzer
from sphinx.util.inspect import signature, stringify_signature

import parl_algos
from parl_algos.cli.train import describe_default
from parl_algos.run.recipes.base import Recipe, offered_settings

POINTER = re.compile(
    r"\s?(?:The\s+other\s+arguments|Arguments)(?:\s+and\s+(?:the\s+)?errors)?\s+are\s+those\s+of\s+"
    r":\w+:`~?([\w.]+)`\."
)
FIELD = re.compile(r"^:(param|raises) \\?\*?\\?\*?([\w.]+):.*(?:\n +\S.*)*\n?", re.MULTILINE)
BEFORE_SPHINX, AFTER_NAPOLEON = 400, 600

Fields = dict[tuple[str, str], str]


def described_by(code: Callable) -> Callable | None:
    """Return the class or function to which a docstring points for its other arguments."""
    match = POINTER.search(code.__doc__ or "")
    if match is None:
        return None
    name = match[1].rpartition(".")[2]
    homes = sys.modules[code.__module__], parl_algos, parl_algos.env, parl_algos.memory
    bases = {base.__name__: base for base in getattr(code, "__mro__", ())}
    return bases.get(name) or next(getattr(home, name) for home in homes if hasattr(home, name))


def fields_of(code: Callable, app: Sphinx) -> Fields:
    """Return what is said of each argument and error, by ``code`` or where that points."""
    other = described_by(code)
    text = str(GoogleDocstring(inspect.cleandoc(code.__doc__ or ""), app.config))
    own = {(match[1], match[2]): match[0].rstrip() for match in FIELD.finditer(text)}
    return {**(fields_of(other, app) if other else {}), **own}


def whole_signature(kind: type) -> inspect.Signature:
    """Return a constructor's signature, with what it passes on to its base spelled out."""
    own = signature(kind.__init__, bound_method=True)
    passed_on = {
        p.kind for p in own.parameters.values() if p.kind in (p.VAR_POSITIONAL, p.VAR_KEYWORD)
    }
    base = described_by(kind)
    if not (passed_on and base in kind.__mro__):
        return own
    found = [p for p in own.parameters.values() if p.kind not in passed_on]
    names = {parameter.name for parameter in found}
    for inherited in whole_signature(base).parameters.values():
        if inherited.name not in names:
            by_position = inspect.Parameter.VAR_POSITIONAL in passed_on
            found.append(
                inherited if by_position else inherited.replace(kind=inherited.KEYWORD_ONLY)
            )
    return own.replace(parameters=sorted(found, key=lambda parameter: parameter.kind))


def is_recipe(code: object) -> bool:
    """Say whether this is a class of settings."""
    return inspect.isclass(code) and issubclass(code, Recipe)


def spell_signature(
    app: Sphinx, what: str, name: str, code: Callable, *_: object
) -> tuple[str, None] | None:
    """Shorten a recipe's signature, whose settings are listed below it, and lengthen others."""
    if is_recipe(code):
        return "(**settings)", None
    if what == "class" and described_by(code):
        spelled = whole_signature(code)
        return stringify_signature(spelled, True, False, unqualified_typehints=True), None
    return None


def list_all_arguments(
    app: Sphinx, what: str, name: str, code: Callable, options: object, lines: list[str]
) -> None:
    """List a recipe's settings, or the arguments for which a docstring points elsewhere."""
    if is_recipe(code):
        lines += ["", *(describe_setting(code, field) for field in offered_settings(code)), ""]
    elif what in ("class", "function") and described_by(code):
        fields = fields_of(code, app)
        taken = whole_signature(code) if what == "class" else signature(code)
        arguments = [
            fields["param", name] for name in taken.parameters if ("param", name) in fields
        ]
        errors = [text for (kind, _), text in fields.items() if kind == "raises"]
        prose = FIELD.sub("", POINTER.sub("", "\n".join(lines)))
        lines[:] = [*prose.splitlines(), "", *"\n".join([*arguments, *errors]).splitlines(), ""]
    if methods := getattr(code, "model_methods", None):
        spelled = ", ".join(f"``{method}``" for method in methods)
        lines[:] = [line.replace("the methods in ``model_methods``", spelled) for line in lines]


def describe_setting(recipe: type[Recipe], field: dataclasses.Field) -> str:
    """Return a setting's line of the reference."""
    default = describe_default(recipe, field)
    return f":param {field.name}: {field.metadata['help']} Default: {default}."


def mend_links_from_source(
    app: Sphinx, page: str, template: str, context: dict[str, object], doctree: object
) -> None:
    """Sphinx takes all names of one source file to be documented under one package's name."""
    if not page.startswith("_modules/") or "body" not in context:
        return
    documented = app.env.domains["py"].objects

    def mended(link: re.Match[str]) -> str:
        path, anchor = link.groups()
        tail = re.sub(r"^parl_algos(\.(run|cluster|core|memory|utils))?\.", "", anchor)
        on_page = (name for name, entry in documented.items() if path.endswith(entry.docname))
        found = next((name for name in on_page if name.endswith(f".{tail}")), anchor)
        return f'href="{path}.html#{anchor if anchor in documented else found}"'

    context["body"] = re.sub(r'href="([^"#]+)\.html#([\w.]+)"', mended, str(context["body"]))


def leave_members_out_of_contents(app: Sphinx, doctree: nodes.document) -> None:
    """Sphinx copies all pages' contents for each page, which with every method takes a minute."""
    for entry in doctree.findall(addnodes.desc):
        if isinstance(entry.parent, addnodes.desc_content):
            entry["no-contents-entry"] = True


def forget_overloads_of_train() -> None:
    """They tell a type checker what is returned, and would hide the arguments from a reader."""
    source = ModuleAnalyzer.for_module(parl_algos.train.__module__)
    source.analyze()
    source.overloads.clear()


def setup(app: Sphinx) -> dict[str, bool]:
    """Register the hooks."""
    forget_overloads_of_train()
    app.connect("doctree-read", leave_members_out_of_contents, BEFORE_SPHINX)
    app.connect("autodoc-process-signature", spell_signature)
    app.connect("autodoc-process-docstring", list_all_arguments, AFTER_NAPOLEON)
    app.connect("html-page-context", mend_links_from_source)
    return {"parallel_read_safe": True}
