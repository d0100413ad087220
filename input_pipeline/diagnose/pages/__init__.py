"""Self-contained HTML pages, with no script, that picture a plan or one of its steps."""
