"""All that knows Cytomine. docs/cytomine.md says how its generations differ."""
