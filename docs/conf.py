import os

from stellarlsu import __version__

project = "stellarlsu"
author = "The stellarlsu developers"
copyright = f"2027, {author}"
release = version = __version__

extensions = [
    "matplotlib.sphinxext.plot_directive",
    "numpydoc",
    "sphinx.ext.autodoc",
    "sphinx.ext.intersphinx",
    "sphinx_automodapi.automodapi",
    "sphinx_automodapi.smart_resolver",
    "sphinx_click",
    "sphinx_copybutton",
]
exclude_patterns = ["_build"]
default_role = "py:obj"

# A broken link is a warning, unless it is to another library or to a base class that is not public.
nitpicky = True
nitpick_ignore_regex = [
    ("py:.*", r"(abc|astropy|enum|matplotlib|numpy|sklearn|specutils)\..*"),
    ("py:class", r"stellarlsu\..*\.(Plugin|PLSSelector|ForwardSelector)"),
]

autodoc_typehints = "none"
automodapi_inheritance_diagram = False
numpydoc_show_class_members = False
plot_formats = [("png", 110)]
plot_html_show_formats = plot_html_show_source_link = False
copybutton_prompt_text = r">>> |\.\.\. |\$ "
copybutton_prompt_is_regexp = True

# Links into other manuals need the network, so they are made only on request.
intersphinx_mapping = {
    "astropy": ("https://docs.astropy.org/en/stable/", None),
    "numpy": ("https://numpy.org/doc/stable/", None),
    "sklearn": ("https://scikit-learn.org/stable/", None),
    "specutils": ("https://specutils.readthedocs.io/en/stable/", None),
}
if not os.environ.get("STELLARLSU_INTERSPHINX"):
    intersphinx_mapping = {}

html_theme = "pydata_sphinx_theme"
html_title = project
html_show_sourcelink = False


def render_as_plain_text(app, env, node, text):
    """Inherited docstrings link into scikit-learn's manual, which is unreachable offline."""
    return text if node["reftarget"] in ("metadata_routing", "meta-estimator") else None


def setup(app):
    app.connect("missing-reference", render_as_plain_text, priority=900)
