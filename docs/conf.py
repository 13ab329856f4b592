project = "flask-webhook-inbox"
extensions = ["sphinx.ext.autodoc"]
html_theme = "furo"
html_show_copyright = False
exclude_patterns = ["_build"]
autodoc_member_order = "bysource"
autodoc_typehints = "none"
autodoc_default_options = {"no-value": True}
