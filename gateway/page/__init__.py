"""The web page. `static/` has all that the browser runs, as it is served."""
