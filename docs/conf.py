"""Sphinx settings. ``extensions`` has the parts of the manual that are derived from the code."""

import sys
from pathlib import Path

from sphinx.application import Sphinx

import parl_algos

sys.path.insert(0, str(Path(__file__).parent / "extensions"))

project = "parl-algos"
author = "the parl-algos contributors"
copyright = author
release = parl_algos.__version__

extensions = [
    *("myst_parser", "sphinx.ext.autodoc", "sphinx.ext.napoleon", "sphinx.ext.viewcode"),
    *("equations", "reference", "tables"),
]
exclude_patterns = ["_build"]
html_theme = "furo"
html_title = project
html_static_path = ["_static"]
html_css_files = ["manual.css"]
html_math_renderer = "mathml"
myst_enable_extensions = ["dollarmath"]
myst_heading_anchors = 3

# What a class inherits from these is other libraries' to describe.
_FOREIGN_BASES = "Layer,Wrapper,Env,VectorEnv,BaseException,OSError,ImportError,IntEnum,Enum"
autodoc_default_options = {
    "members": True,
    "inherited-members": f"{_FOREIGN_BASES},object,int,tuple,dict",
    "show-inheritance": True,
}
autodoc_inherit_docstrings = False
autodoc_member_order = "bysource"
autodoc_typehints = "signature"
python_maximum_signature_line_length = 80
python_use_unqualified_type_names = True
toc_object_entries_show_parents = "hide"
napoleon_use_ivar = True


def _mark_chinese(
    app: Sphinx, page: str, template: str, context: dict[str, object], _: object
) -> None:
    """Without that, a browser may draw the characters in their Japanese forms."""
    if page.startswith("zh/"):
        context["language"] = "zh-CN"


def setup(app: Sphinx) -> None:
    """Register the hook above."""
    app.connect("html-page-context", _mark_chinese)
