"""Views, which say what a language's own types hold. There is one file for each language."""
