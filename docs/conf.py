"""How Sphinx builds the manual as a site: `make docs`. Neither building it nor reading it uses the network."""

from importlib import import_module

from sphinx.util import logging

project = "torchkeep"
extensions = ["myst_parser", "sphinx.ext.autodoc", "sphinx.ext.napoleon"]

# The pages are also read as plain files on GitHub, so headings get the anchors that they have there.
myst_heading_anchors = 4
smartquotes = False  # it would turn the dashes of --force into one

# Docstrings put code in single backticks.
default_role = "literal"
napoleon_use_ivar = True
autodoc_member_order = "bysource"
# The annotations name private aliases, which would tell a reader nothing.
autodoc_typehints = "none"
autodoc_preserve_defaults = True

html_theme = "furo"
html_title = project
html_show_copyright = False
html_copy_source = False


def setup(app):
    app.connect("env-check-consistency", warn_of_missing_names)


def warn_of_missing_names(app, env):
    """autodoc passes over a name without a word if it cannot see it."""
    documented = env.get_domain("py").objects
    for package in ("torchkeep", "torchkeep.lightning", "torchkeep.transformers"):
        for name in import_module(package).__all__:
            if f"{package}.{name}" not in documented:
                logging.getLogger(__name__).warning("%s.%s is missing from reference.rst", package, name)
