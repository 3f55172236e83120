"""One module for each family of hooks. Each turns a program and a point into a link."""
